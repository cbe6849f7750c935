//! Runs shell scripts in isolation. The oracle is the same script, run in a copy of the folder.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use tempfile::TempDir;
use warpguard_tracer::{Change, Error, FileIsolation, Limits, Run, observe};

const LIMITS: Limits = Limits { time: Duration::from_secs(120), written: u64::MAX };
/// Every name, kind, link, permission and content below the parent of the working folder.
const SHOW: &str = r#"cd "$TOP"; find . -printf '%p %y %l %m\n' | sort; grep -r '' . | sort"#;

/// A temporary folder with some files, folders and links.
struct Fixture {
    _folder: TempDir,
    path: PathBuf,
}

impl Fixture {
    fn new() -> Fixture {
        let folder = tempfile::tempdir().unwrap();
        let fixture = Fixture { path: folder.path().canonicalize().unwrap(), _folder: folder };
        fixture.plain(
            "mkdir -p run top/here/d/e top/here/empty top/side; cd top/here
             echo 1 >a; echo 2 >d/a; echo 3 >d/e/b; echo 4 >../side/a
             ln -s ../side s; ln -s ../side/a l; ln -s ../side/new dangling",
        );
        fixture
    }

    fn command(&self, script: &str) -> Command {
        let (mut command, here) = (Command::new("sh"), self.path.join("top/here"));
        command.args(["-c", script]).env("TOP", self.path.join("top")).stdin(Stdio::null());
        command.current_dir(if here.exists() { &here } else { &self.path }).stderr(Stdio::null());
        command
    }

    fn as_text(&self, bytes: Vec<u8>) -> String {
        String::from_utf8(bytes).unwrap().replace(self.path.to_str().unwrap(), "")
    }

    fn plain(&self, script: &str) -> String {
        self.as_text(self.command(script).output().unwrap().stdout)
    }

    fn isolation(&self, hidden: &[&str]) -> FileIsolation {
        let hidden = hidden.iter().map(|name| self.path.join("top/here").join(name)).collect();
        FileIsolation::new(&self.path.join("run"), |path| path.ends_with("shared"), &hidden)
            .unwrap()
    }

    fn run_isolated(
        &self,
        isolation: &mut FileIsolation,
        script: &str,
        limits: Limits,
    ) -> (Run, String) {
        let output = self.path.join("run/stdout");
        let mut command = self.command(script);
        let run = isolation.run(command.stdout(File::create(&output).unwrap()), limits).unwrap();
        (run, self.as_text(fs::read(output).unwrap()))
    }
}

/// Checks that the script changes no real file, and sees what it does without isolation. Returns
/// what it prints.
#[track_caller]
fn check(script: &str) -> String {
    let (fixture, script) = (Fixture::new(), format!("{script}\n{SHOW}"));
    let with_times = format!("{SHOW}; find . -printf '%p %T@ %C@ %n\\n'");
    let before = fixture.plain(&with_times);
    let (_, seen) = fixture.run_isolated(&mut fixture.isolation(&[]), &script, LIMITS);
    assert_eq!(fixture.plain(&with_times), before, "{script}");
    assert_eq!(seen, Fixture::new().plain(&script), "{script}");
    seen
}

#[test]
fn a_program_sees_its_changes_by_every_path_and_nobody_else_does() {
    let seen = check(
        r#"echo x >"$TOP/side/absolute"; echo x >>l; echo x >dangling; echo x >s/../side/up
        echo x >/proc/self/cwd/by-proc; exec 5<d/a; echo x >>/dev/fd/5; echo x >/dev/null
        mkdir -p n/m; (cd n/m; /bin/pwd; echo x >../../d/e/b; cat ../../a; ls ../..)
        printf '#!/bin/sh\necho ran' >n/script; chmod +x n/script; n/script
        ln a hard; echo x >>hard; cat a; touch -d 2001-01-01 d/e/b; stat -c %Y d/e/b
        mv d moved; rmdir empty; mkfifo pipe; (echo piped >pipe &); cat pipe; rm pipe
        sed -i s/4/5/ s/a; truncate -s 1 s/a; cp -a moved copy; rm -r moved"#,
    );
    for part in ["/top/here/n/m\n", "ran\n", "piped\n", "./side/new:x", "./here/copy/a:x"] {
        assert!(seen.contains(part), "{part}: {seen}");
    }
}

#[test]
fn random_changes_have_the_results_that_they_have_outside() {
    let names = ["a", "b", "d", "d/a", "d/e", "d/e/b", "empty", "l", "s/a", "s/n", "dangling"];
    let names = [&names[..], &["n", "n/a", "../side/a", "d/../b", "$TOP/here/d/n"]].concat();
    let steps = ["echo $n >A", "echo $n >>A", "cat A", "ls A", "rm A", "rm -r A", "mkdir A"];
    let steps = [&steps[..], &["rmdir A", "mv -T A B", "cp -rT A B", "ln -sT A B"]].concat();
    for seed in 0..6 {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut pick = |all: &[&'static str]| all[random.next_u32() as usize % all.len()];
        let line = |number| {
            let step = pick(&steps).replace('A', pick(&names)).replace('B', pick(&names));
            format!("n={number}; ({step}); echo $n $?\n")
        };
        check(&(0..30).map(line).collect::<String>());
    }
}

#[test]
fn a_long_listing_has_each_new_file_once() {
    let seen = check("for n in $(seq 1500); do : >d/a-name-of-some-length-$n; done; ls d | wc -l");
    assert!(seen.starts_with("1502\n"));
}

#[test]
fn sockets_and_files_without_a_name_are_private() {
    let script = r#"python3 -c '
import os, socket
server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
server.bind("d/socket"); server.listen(); client.connect("s/../here/d/socket")
unnamed = os.open("d", os.O_TMPFILE | os.O_WRONLY)
os.write(unnamed, b"linked\n")
os.link(f"/proc/self/fd/{unnamed}", "named", src_dir_fd=unnamed, follow_symlinks=True)
long = "d/" + "x" * 80; socket.socket(socket.AF_UNIX).bind(long)
os.utime(os.open("a", os.O_RDONLY))'"#;
    assert!(check(script).contains("./here/named:linked"));
}

#[test]
fn changes_are_listed_and_hidden_files_are_missing() {
    let fixture = Fixture::new();
    let mut isolation = fixture.isolation(&["d/a", "d/e"]);
    let script =
        "ls d; echo new >d/a; : <>a; rm l; ln -s x k; echo x >s/b; echo x >shared; cat s/a";
    let (run, seen) = fixture.run_isolated(&mut isolation, script, LIMITS);
    assert_eq!(seen, "4\n");
    assert!(run.read.contains(&fixture.path.join("top/side/a")));
    assert_eq!(fixture.plain("cat shared d/a"), "x\n2\n");
    let describe = |(path, change): (PathBuf, Change)| {
        let what = match change {
            Change::Written(file) => fs::read_to_string(file).unwrap(),
            Change::Opened(_) => "opened".into(),
            other => format!("{other:?}"),
        };
        format!(
            "{} {}",
            path.strip_prefix(fixture.path.join("top")).unwrap().display(),
            what.trim()
        )
    };
    let changes: Vec<String> = isolation.changes().unwrap().into_iter().map(describe).collect();
    let expected =
        ["here/a opened", "here/d/a new", "here/k Linked(\"x\")", "here/l Removed", "side/b x"];
    assert_eq!(changes, expected);
}

#[test]
fn a_run_ends_at_its_limits_with_all_its_processes() {
    let fixture = Fixture::new();
    let mut isolation = fixture.isolation(&[]);
    let short = Limits { time: Duration::from_secs(1), ..LIMITS };
    let (run, pid) =
        fixture.run_isolated(&mut isolation, "setsid sleep 500 & echo $!; wait", short);
    assert!(run.status.is_none() && !run.was_killed);
    assert!(fs::read(format!("/proc/{}/cmdline", pid.trim())).unwrap_or_default().is_empty());
    let (run, _) =
        fixture.run_isolated(&mut isolation, "yes >endless", Limits { written: 1 << 20, ..LIMITS });
    assert!(run.status.is_none());
    let (run, _) =
        fixture.run_isolated(&mut isolation, "sh -c 'kill -9 $$'; echo >/dev/full; exit 7", LIMITS);
    assert_eq!((run.status.unwrap().code(), run.was_killed), (Some(7), true));
    let missing = isolation.run(&mut Command::new(fixture.path.join("missing")), LIMITS);
    assert!(matches!(missing, Err(Error::Start(_))));
}

#[test]
fn an_observed_run_changes_the_real_files_and_tells_which() {
    let fixture = Fixture::new();
    let script = "cat l >d/a; : <>a; mkdir -p d/e n; echo >t; mv t n/final; read -r _; exit 3";
    let (status, accesses) = observe(&mut fixture.command(script)).unwrap();
    assert_eq!((status.unwrap().code(), &*fixture.plain("cat d/a")), (Some(3), "4\n"));
    let ours = |paths: &BTreeSet<PathBuf>| {
        let relative =
            paths.iter().filter_map(|path| path.strip_prefix(fixture.path.join("top")).ok());
        relative.map(|path| path.display().to_string()).collect::<Vec<_>>()
    };
    assert_eq!(ours(&accesses.read), ["here/a", "side/a"]);
    assert_eq!(ours(&accesses.written), ["here/d/a", "here/n", "here/n/final"]);
    assert!(accesses.executed.contains(&Path::new("/bin/sh").canonicalize().unwrap()));
    assert!(accesses.read_standard_input);
}
