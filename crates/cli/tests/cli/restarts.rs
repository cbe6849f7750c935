//! The host's side of `run --checkpoint`: files, times, random numbers, pointers and processes.

use crate::support::{
    CommandOutput, TestFolder, command_like, mpirun, on_both_devices, path_string,
    portable_program, preload_library, wait_until, with_checkpoint_failure, words,
};
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

on_both_devices!(
    files_and_output_are_those_of_an_uninterrupted_run,
    times_and_random_numbers_are_repeated,
    pointers_that_come_back_are_valid,
    memory_from_a_pool_is_saved_after_a_reset
);

const SAVE_ALWAYS: &str = "run --checkpoint ../saved --every 0s --threads 2";
/// The shell commands that `host_state files` runs after each step.
const CHANGES: &str = r#"[ -s table ] || echo header >>table; echo "row $1" >>table; echo "line $1" >>log
    echo "$(cat sum) + $1" >sum.new; mv sum.new sum; sed -i s/a/aa/ edited
    case $1 in
        0) mv results results.old; mkdir results; cat input >results/copy; rm input; ln -s log link;;
        1) ln edited hard; echo more >>hard; mv log log.1; truncate -s 3 results.old/old;;
        2) rm -r results.old/deep;;
    esac"#;

fn program() -> String {
    portable_program("tests/programs/host_state.cu")
}

/// Creates the files that `host_state files` and [`CHANGES`] work on.
fn with_files(folder: &TestFolder) -> &TestFolder {
    fs::create_dir_all(folder.path("results/deep")).unwrap();
    for (name, text) in
        [("counter", "7"), ("mapped", "aaaa"), ("sum", "0"), ("edited", "a\n"), ("input", "data")]
    {
        folder.write(name, text);
    }
    words("log out results/old results/deep/old")
        .iter()
        .for_each(|name| folder.write(name, "earlier\n"));
    folder
}

/// Each file's text, by its path from `folder`.
fn tree(folder: &Path) -> BTreeMap<PathBuf, String> {
    let mut all = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let (path, name) = (entry.path(), PathBuf::from(entry.file_name()));
        if path.is_dir() {
            all.extend(tree(&path).into_iter().map(|(inner, text)| (name.join(inner), text)));
        }
        all.insert(
            name,
            path.read_link()
                .map_or(fs::read_to_string(&path).unwrap_or_default(), |to| format!("{to:?}")),
        );
    }
    all
}

/// `warpguard FLAGS -- host_state ARGS`, as `"$@"` in a shell's `line`.
fn in_shell(folder: &TestFolder, line: &str, flags: &str, args: &[&str]) -> Command {
    let inner = folder.command(&[&words(flags)[..], &["--", &program()], args].concat());
    let mut shell = command_like(&inner, "sh");
    shell
        .args(["-c", line, "sh"])
        .arg(inner.get_program())
        .args(inner.get_args())
        .stdin(Stdio::null());
    shell
}

/// Restarts a job until it finishes. In turn, a run is stopped at its first checkpoint or killed at
/// its second. `command` gets the number of the run. Returns the outputs of all runs.
fn in_many_runs(mut command: impl FnMut(usize) -> Command) -> Vec<CommandOutput> {
    let mut outputs: Vec<CommandOutput> = Vec::new();
    while outputs.last().is_none_or(|output| [75, 137].contains(&output.code)) {
        let failure = ["term 0 0", "after 2 0"][outputs.len() % 2];
        outputs
            .push(CommandOutput::of(with_checkpoint_failure(&mut command(outputs.len()), failure)));
        assert!(outputs.len() < 60);
    }
    let last = outputs.pop().unwrap().success();
    assert!(
        outputs.len() > 1 && last.stderr.contains("Resumed") || last.stderr.is_empty(),
        "{}",
        last.stderr
    );
    outputs.into_iter().chain([last]).collect()
}

fn files_and_output_are_those_of_an_uninterrupted_run(folder: &TestFolder) {
    let lines =
        [(r#"exec "$@" >>out"#, ""), (r#"{ echo first; exec "$@"; } >out"#, "--protect dmr")];
    for (line, protect) in lines {
        let [uninterrupted, interrupted] = [(); 2].map(|()| TestFolder::new(folder.device));
        CommandOutput::of(&mut in_shell(
            with_files(&uninterrupted),
            line,
            &format!("run {protect}"),
            &["files", CHANGES],
        ))
        .success();
        with_files(&interrupted);
        in_many_runs(|_| {
            in_shell(&interrupted, line, &format!("{SAVE_ALWAYS} {protect}"), &["files", CHANGES])
        });
        assert_eq!(tree(&interrupted.path("")), tree(&uninterrupted.path("")));
        assert_eq!(
            Vec::from_iter(tree(&interrupted.path("../saved")).into_keys()),
            [Path::new("lock")]
        );
    }
}

#[test]
fn what_others_write_between_runs_is_never_lost() {
    let folder = TestFolder::new("cpu");
    let job = |command: &str, failure: &str| {
        CommandOutput::of(with_checkpoint_failure(
            &mut in_shell(&folder, r#"exec "$@" >>out"#, SAVE_ALWAYS, &["files", command]),
            failure,
        ))
    };
    let read = |name: &str| fs::read_to_string(folder.path(name)).unwrap();
    let command = "echo $1 >>log; echo $1 >made; [ $1 != 2 ] || [ -z $SABOTAGE ] || { kill $PPID; sleep 30; }";
    with_files(&folder);
    job(command, "none").assert_exit(75, &[]);

    // A restart that is refused leaves all as it found it.
    let before = tree(&folder.path(""));
    folder
        .warpguard(&[&words(SAVE_ALWAYS)[..], &["--", &program(), "seeds"]].concat())
        .assert_exit(3, &["doesn't repeat"]);
    assert_eq!(tree(&folder.path("")), before);

    std::thread::sleep(std::time::Duration::from_millis(20));
    folder.write("counter", "99");
    job(command, "").assert_exit(3, &["counter was changed after the run"]);
    assert_eq!(read("counter"), "99");
    fs::remove_file(folder.path("counter")).unwrap();
    folder.write("log", read("log") + "of another\n");
    folder.write("made", "of another");
    job(command, "").assert_exit(0, &["Resumed", "made may have had changes"]);
    assert_eq!(read("log"), "earlier\nof another\n0\n1\n2\n3\n");
    assert_eq!(read("../saved/warpguard-kept/1/made"), "of another");
}

#[test]
fn a_file_that_no_longer_takes_the_output_is_left_alone() {
    let folder = TestFolder::new("cpu");
    let job = |line| {
        CommandOutput::of(&mut in_shell(
            &folder,
            line,
            SAVE_ALWAYS,
            &["files", "[ -z $STOP ] || { kill $PPID; sleep 30; }"],
        ))
    };
    with_files(&folder);
    job(r#"STOP=1 exec "$@" >first"#).assert_exit(75, &[]);
    job(r#"exec "$@" >second"#).success();
    let [first, second] =
        ["first", "second"].map(|name| fs::read_to_string(folder.path(name)).unwrap());
    assert!(
        first.ends_with("step 0\n") && second.starts_with(&first) && second.ends_with("step 3\n")
    );
}

#[test]
fn a_run_resumes_from_the_sample_of_version_2() {
    let (folder, sample) = (TestFolder::new("cpu"), "tests/samples/v2/checkpoints/run");
    let program = path_string(warpguard_testkit::program(
        format!("{sample}/tally.c"),
        &["-ldl", "-cudart", "none"],
    ));
    folder.copy_in(&warpguard_testkit::root().join(sample).join("job"), "");
    // A copy has lost the times of its files.
    folder.write("saved/warpguard-files/alive", "closed");
    let before = fs::read_to_string(folder.path("log")).unwrap();
    let seed: u64 = words(&before).last().unwrap().parse().unwrap();
    let output = folder.warpguard(&["run", "--checkpoint", "saved", "--", &program]).success();
    assert!(output.stdout == "k\nk\nk\n" && output.stderr.contains("Resumed after 2"));
    let after = ["log", "total"].map(|name| fs::read_to_string(folder.path(name)).unwrap());
    assert_eq!(after, [format!("{before}3 {}\n", seed + 1), "13\n".into()]);
}

#[test]
fn a_damaged_journal_is_refused() {
    let folder = TestFolder::new("cpu");
    let mut job = in_shell(
        with_files(&folder),
        r#"exec "$@""#,
        SAVE_ALWAYS,
        &["files", "kill $PPID; sleep 30"],
    );
    CommandOutput::of(&mut job).assert_exit(75, &[]);
    for name in ["copy-0", "entries", "ranges"] {
        let path = folder.path("../saved/warpguard-files").join(name);
        let good = fs::read(&path).unwrap();
        fs::write(&path, [&[good[0] ^ 1], &good[1..]].concat()).unwrap();
        CommandOutput::of(&mut job).assert_exit(3, &[&format!("{name} is damaged")]);
        assert_eq!(folder.warpguard(&words("checkpoint verify ../saved")).code, 1);
        fs::write(&path, good).unwrap();
    }
}

fn times_and_random_numbers_are_repeated(folder: &TestFolder) {
    let outputs = in_many_runs(|run| {
        // Then the deadline of the program's wait has passed by the real clock.
        std::thread::sleep(std::time::Duration::from_secs(if run == 3 { 2 } else { 0 }));
        in_shell(folder, r#"exec "$@""#, SAVE_ALWAYS, &["seeds"])
    });
    let last = &outputs.last().unwrap().stdout;
    assert!(
        last.ends_with("right\n")
            && outputs.iter().any(|output| output.code == 75 && output.stdout.contains("seed"))
    );
    assert!(
        outputs
            .iter()
            .filter(|output| output.code == 75)
            .all(|output| last.starts_with(&output.stdout)),
        "{last}"
    );
    // Another job gets other numbers.
    assert_ne!(
        CommandOutput::of(&mut in_shell(folder, r#"exec "$@""#, SAVE_ALWAYS, &["seeds"]))
            .success()
            .stdout[..16],
        last[..16]
    );
}

fn pointers_that_come_back_are_valid(folder: &TestFolder) {
    for mode in ["pointers", "managed_pointers"] {
        let outputs = in_many_runs(|run| {
            in_shell(folder, &format!(r#"PADDING={run}000 exec "$@""#), SAVE_ALWAYS, &[mode])
        });
        assert_eq!(outputs.last().unwrap().stdout, "total 120\n");
    }
}

fn memory_from_a_pool_is_saved_after_a_reset(folder: &TestFolder) {
    let job =
        |line| CommandOutput::of(&mut in_shell(folder, line, "run --checkpoint saved", &["pool"]));
    job(r#"STOP=1 exec "$@""#).assert_exit(75, &[]);
    assert_eq!(job(r#"exec "$@""#).success().stdout, "1013904223\n");
}

#[test]
fn what_cannot_be_resumed_is_refused_at_the_save_and_named_by_doctor() {
    let folder = TestFolder::new("cpu");
    CommandOutput::of(&mut in_shell(&folder, r#"exec "$@""#, SAVE_ALWAYS, &["racing_threads"]))
        .assert_exit(3, &["at the same time"]);
    let doctor = |mode| {
        folder.warpguard(&["doctor", "--json", "--", &program(), mode]).json()["not_resumable"]
            .to_string()
    };
    assert!(doctor("racing_threads").contains("at the same time"));
    assert!(doctor("unlogged_seed").contains("other device calls"));
    assert_eq!(doctor("seeds"), "null");
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_that_writes_an_array_is_refused() {
    let (folder, program) =
        (TestFolder::new("cuda"), portable_program("tests/programs/surface.cu"));
    folder
        .warpguard(&["run", "--checkpoint", "saved", "--", &program])
        .assert_exit(3, &["whose array"]);
    assert!(folder.warpguard(&["doctor", "--", &program]).stdout.contains("whose array"));
}

#[test]
fn a_stop_before_any_device_call_leaves_a_checkpoint_also_without_locks() {
    let folder = TestFolder::new("cpu");
    let script =
        r#"echo once >>log; [ -z "$STOP" ] || { kill $PPID; sleep 30; }; exec "$0" pointers"#;
    let mut job =
        folder.command(&["run", "--checkpoint", "saved", "--", "sh", "-c", script, &program()]);
    job.env("LD_PRELOAD", preload_library("no_locks"));
    CommandOutput::of(job.env("STOP", "1")).assert_exit(75, &[]);
    folder.warpguard(&words("checkpoint verify saved")).success();
    assert_eq!(CommandOutput::of(job.env("STOP", "")).success().stdout, "total 120\n");
    assert_eq!(fs::read_to_string(folder.path("log")).unwrap(), "once\n");
}

#[test]
fn a_signal_to_any_process_is_a_request_and_none_outlives_a_kill() {
    let folder = TestFolder::new("cpu");
    for (signal, to_warpguard, code) in [("-TERM", false, Some(75)), ("-KILL", true, None)] {
        let script = "trap 'exit 0' TERM; sleep 600 & echo $! >../pid; wait";
        let mut job = folder.command(&["run", "--checkpoint", "saved", "--", "sh", "-c", script]);
        let mut job = job.stderr(Stdio::null()).spawn().unwrap();
        let pid =
            || fs::read_to_string(folder.path("../pid")).unwrap_or_default().trim().to_owned();
        wait_until(|| Path::new(&format!("/proc/{}/exe", pid())).exists());
        let target = if to_warpguard { job.id().to_string() } else { pid() };
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill {signal} {target}")])
                .status()
                .unwrap()
                .success()
        );
        assert_eq!(job.wait().unwrap().code(), code);
        wait_until(|| !Path::new(&format!("/proc/{}/exe", pid())).exists());
    }
}

#[test]
fn ranks_stop_together_and_share_their_files() {
    let folder = TestFolder::new("cpu");
    // Rank 1 alone is asked to stop, once rank 0 has succeeded.
    let command = r#"echo "$OMPI_COMM_WORLD_RANK $1" >>log; [ "$OMPI_COMM_WORLD_RANK $1 $STOP" != "1 3 yes" ] ||
        { until grep -q Succeeded saved/all/rank-0; do sleep 0.05; done; kill $PPID; sleep 30; }"#;
    let script = r#"mkdir -p $OMPI_COMM_WORLD_RANK; cd $OMPI_COMM_WORLD_RANK; echo aaaa >mapped; exec "$0" files "cd ..; $1""#;
    let job = folder.command(&[
        "run",
        "--checkpoint",
        "saved/%r",
        "--",
        "sh",
        "-c",
        script,
        &program(),
        command,
    ]);
    folder.write("log", "earlier\n");
    let out = || fs::File::options().append(true).create(true).open(folder.path("out")).unwrap();
    CommandOutput::of(mpirun("2", &job).env("STOP", "yes").stdout(out())).assert_exit(75, &[]);
    ["saved/0", "saved/1"]
        .iter()
        .for_each(|saved| _ = folder.warpguard(&["checkpoint", "verify", saved]).success());
    CommandOutput::of(mpirun("2", &job).stdout(out()))
        .assert_exit(0, &["Resumed after 4 launches"]);
    assert_eq!(fs::read_to_string(folder.path("out")).unwrap().matches("step ").count(), 8);
    let log = fs::read_to_string(folder.path("log")).unwrap();
    let mut lines: Vec<&str> = log.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines.join(","), "0 0,0 1,0 2,0 3,1 0,1 1,1 2,1 3,earlier");
}

/// Runs `script` around the program as the job `name`.
/// With `$STOP` set, the job is stopped where the script calls `stop`.
fn scripted(folder: &TestFolder, name: &str, redirect: &str, script: &str) -> Command {
    let script = format!(
        r#"stop() {{ [ -z "$STOP" ] || {{ kill $PPID; sleep 30; }}; }}; "$0" pointers >/dev/null; {script}"#
    );
    let flags = format!("run --checkpoint ../{name} --");
    let inner = folder.command(&[&words(&flags)[..], &["sh", "-c", &script, &program()]].concat());
    let mut shell = command_like(&inner, "sh");
    shell.args(["-c", &format!(r#"exec "$@" {redirect}"#), "sh"]);
    shell.arg(inner.get_program()).args(inner.get_args());
    shell
}

#[test]
fn decisions_by_file_time_size_or_mode_are_those_of_an_uninterrupted_run() {
    let script = r#"[ data -nt source ] || echo made >>data; [ stamp -nt source ] || { echo once >>log; touch stamp; }
        [ -x source ] || { echo unlocked >>log; chmod +x source; }
        [ -s big ] && echo big >>log; echo small >big; [ -s gone ] && rm gone && echo gone >>log
        echo one >>first; printf X 1<>second; echo two >>first
        perl -MIO::Socket::UNIX -e 'IO::Socket::UNIX->new(Local => "socket", Listen => 1) or die' || exit 1
        echo before; mv out moved; stop; echo after"#;
    for redirect in [">out", ">>out"] {
        let folder = TestFolder::new("cpu");
        let setup = "touch -d yesterday data stamp; touch source; truncate -s 65M big gone; echo a >first; ln first second";
        assert!(
            Command::new("sh")
                .args(["-c", setup])
                .current_dir(folder.path(""))
                .status()
                .unwrap()
                .success()
        );
        let mut job = scripted(&folder, "saved", redirect, script);
        (0..2).for_each(|_| CommandOutput::of(job.env("STOP", "1")).assert_exit(75, &[]));
        CommandOutput::of(job.env("STOP", "")).success();
        let texts = ["data", "log", "first", "moved"]
            .map(|name| fs::read_to_string(folder.path(name)).unwrap());
        assert_eq!(
            texts,
            ["made\n", "once\nunlocked\nbig\ngone\n", "X\none\ntwo\n", "before\nafter\n"]
        );
    }
}

#[test]
fn jobs_that_share_a_file_each_write_their_lines_once() {
    let folder = TestFolder::new("cpu");
    let job = |name| {
        scripted(
            &folder,
            name,
            ">>out",
            &format!("echo {name} begins; echo same; stop; echo {name} ends"),
        )
    };
    for name in ["a", "bb", "a", "bb"] {
        CommandOutput::of(job(name).env("STOP", "1")).assert_exit(75, &[]);
    }
    for name in ["a", "bb"] {
        CommandOutput::of(&mut job(name)).success();
    }
    let out = fs::read_to_string(folder.path("out")).unwrap();
    assert_eq!(out, "a begins\nsame\na ends\nbb begins\nsame\nbb ends\n");
}

#[test]
fn a_process_that_writes_to_the_jobs_file_during_a_restart_loses_nothing() {
    use std::io::Write;
    for keeps_it_open in [false, true] {
        let folder = TestFolder::new("cpu");
        let mut job = scripted(&folder, "saved", "", "echo job >>log; stop");
        CommandOutput::of(job.env("STOP", "1")).assert_exit(75, &[]);
        let open = || fs::File::options().append(true).open(folder.path("log")).unwrap();
        let (held, mut lines) = (keeps_it_open.then(open), 0);
        let output = std::thread::scope(|scope| {
            let restart = scope.spawn(|| CommandOutput::of(job.env("STOP", "")));
            while !restart.is_finished() {
                open().write_all(format!("{lines}\n").as_bytes()).unwrap();
                lines += 1;
                std::thread::sleep(std::time::Duration::from_micros(200));
            }
            restart.join().unwrap()
        });
        drop(held);
        assert!(
            output.code == 0 || keeps_it_open && output.stderr.contains("keeps writing"),
            "{}",
            output.stderr
        );
        let log = fs::read_to_string(folder.path("log")).unwrap();
        let (ours, others): (Vec<&str>, Vec<&str>) = log.lines().partition(|line| *line == "job");
        assert_eq!(ours.len(), 1);
        assert!(others.into_iter().map(|line| line.parse::<u32>().unwrap()).eq(0..lines));
    }
}
