//! What `--out` may replace, results that are damaged, and what a killed command leaves.

use crate::support::{
    CommandOutput, TestFolder, portable_program, preload_library, rows, wait_until, words,
};
use std::fs;
use std::path::Path;
use std::process::Stdio;
use warpguard_error::Error;
use warpguard_results::Store;

fn names(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    entries.map(|name| name.into_string().unwrap()).collect()
}

#[test]
fn no_command_replaces_a_file_that_the_user_wrote() {
    let folder = TestFolder::new("cpu");
    let workload = folder.known_workload(&["low_byte"], "1");
    folder.warpguard(&words("inject -n 5 --shard 0/2 --out shard known.toml")).success();
    for (command, files) in [
        ("inject -n 5 known.toml", "summary.json report.html recording.wgr results.sqlite"),
        ("inject -n 5 known.toml", "results.sqlite-wal results.sqlite-journal"),
        ("harden known.toml", "audit.csv report.html harden.json before/summary.json"),
        ("merge shard", "summary.json report.html recording.wgr"),
        ("report shard", "report.html"),
        ("profile known.toml", "profile.json"),
        ("simulate known.toml", "simulation.json simulation.html"),
        ("run known.toml", "out.bin"),
    ] {
        for name in words(files) {
            let path = folder.path("mine").join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, "{\"my\": \"own work\"}").unwrap();
            folder
                .warpguard(&words(&format!("{command} --out mine")))
                .assert_exit(2, &[name, "another --out"]);
            assert_eq!(fs::read_to_string(&path).unwrap(), "{\"my\": \"own work\"}");
            fs::remove_dir_all(folder.path("mine")).unwrap();
        }
    }
    // A command does replace the files that warpguard wrote, and a recording may be the target in its campaign's folder.
    fs::create_dir(folder.path("own")).unwrap();
    fs::copy(folder.path("shard/recording.wgr"), folder.path("own/recording.wgr")).unwrap();
    for command in ["inject -n 5", "profile", "simulate"].repeat(2) {
        folder.warpguard(&words(&format!("{command} --out own own/recording.wgr"))).success();
    }
    folder.warpguard(&["run", "--out", "own", workload]).success();
    let before = fs::read(folder.path("own/out.bin")).unwrap();
    folder.warpguard(&["run", "--out", "own", folder.known_workload(&["clear"], "1")]).success();
    assert_ne!(fs::read(folder.path("own/out.bin")).unwrap(), before);
}

#[test]
fn each_buffer_is_saved_to_a_file_of_its_own() {
    let folder = TestFolder::new("cpu");
    let workload =
        fs::read_to_string(folder.path(folder.known_workload(&["low_byte"], "1"))).unwrap();
    let buffers = ["a/b", "a_b", "a_b-2", "c/d"].iter().zip(1..).map(|(name, start)| {
        format!("'{name}' = {{ dtype = 'u8', shape = 1, fill = 'iota', start = {start} }}\n")
    });
    let workload = workload
        .replace("['out']", "['a/b', 'a_b', 'a_b-2', 'c/d']")
        .replace("[buffers]\n", &format!("[buffers]\n{}", String::from_iter(buffers)));
    folder.write("known.toml", workload);
    folder
        .warpguard(&words("run --out o known.toml"))
        .assert_exit(0, &["`a/b` is saved as o/a_b-3.bin"]);
    let saved = ["a_b-3", "a_b", "a_b-2", "c_d"].map(|name| folder.path(&format!("o/{name}.bin")));
    assert_eq!(saved.map(|path| fs::read(path).unwrap()).concat(), [1, 2, 3, 4]);
}

#[test]
fn a_flipped_bit_anywhere_in_the_results_is_refused_or_changes_nothing() {
    let folder = TestFolder::new("cpu");
    let good = folder
        .inject("-n 80", &[folder.known_workload(&["low_byte"], "1")])
        .folder
        .join(Store::FILE);
    let read = |path: &Path| {
        let (store, mut rows) = (Store::read(path)?, Vec::new());
        store.verify()?;
        store.rows(|row| {
            rows.push(format!("{row:?}"));
            Ok(())
        })?;
        let summary = serde_json::to_string(&store.summary()?).unwrap();
        Ok::<_, Error>((rows, summary, store.identity()?, store.provenance()?))
    };
    let (expected, bytes, mut refused) = (read(&good).unwrap(), fs::read(&good).unwrap(), 0);
    // The headers of pages, and a sample of all else.
    for at in (0..bytes.len()).filter(|at| at % 16384 < 12 || at % 149 == 0) {
        let mut damaged = bytes.clone();
        damaged[at] ^= 1 << (at % 8);
        folder.write("damaged.sqlite", damaged);
        match read(&folder.path("damaged.sqlite")) {
            Ok(found) => assert!(found == expected, "byte {at}"),
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 100, "{refused}");
}

#[test]
fn every_command_refuses_results_that_were_changed() {
    let folder = TestFolder::new("cpu");
    folder.known_workload(&["low_byte"], "1");
    for (out, change) in [
        ("a", "UPDATE trials SET elements = elements + 1 WHERE trial = 8"),
        ("b", "DELETE FROM trials WHERE trial = 8"),
        ("c", "UPDATE campaign SET value = '18' WHERE key = 'end'"),
    ] {
        let inject = format!("inject -n 20 --shard 0/2 --out {out} known.toml");
        folder.warpguard(&words(&inject)).success();
        let database = rusqlite::Connection::open(folder.path(out).join(Store::FILE)).unwrap();
        assert_eq!(database.execute(change, []), Ok(1));
        for line in [inject, format!("report {out}"), format!("merge --out all {out}")] {
            folder.warpguard(&words(&line)).assert_exit(2, &["results.sqlite is damaged"]);
        }
        assert!(folder.path(out).join("summary.json").exists());
    }
}

#[test]
fn without_locks_a_folder_serves_one_command_and_resumes_after_a_kill() {
    let folder = TestFolder::new("cpu");
    let (workload, library) =
        (folder.known_workload(&["low_byte"], "2"), preload_library("no_locks"));
    let command = |line: &str| {
        let mut command = folder.command(&words(line));
        command.env("LD_PRELOAD", &library);
        command
    };
    let run_line = |line: &str| CommandOutput::of(&mut command(line));
    let mut endless = command("inject -n 100000000 --out o known.toml");
    let mut child = endless.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    wait_until(|| {
        folder.path("o/results.sqlite").metadata().is_ok_and(|data| data.len() > 100_000)
    });
    run_line("inject -n 300 --out o known.toml").assert_exit(2, &["another command is using o"]);
    run_line("report o").assert_exit(2, &["another command is using o"]);
    child.kill().unwrap();
    child.wait().unwrap();
    run_line("inject -n 300 --out o known.toml").success();
    assert_eq!(rows(&folder.path("o")).unwrap()[..300], folder.inject("-n 300", &[workload]).rows);
    run_line("merge --out merged o").success();
    assert!(!names(&folder.path("o")).iter().any(|name| name.starts_with('.')));
}

#[test]
fn an_unfinished_file_is_removed_only_once_its_command_is_dead() {
    let (folder, relu) = (TestFolder::new("cpu"), portable_program("examples/relu.cu"));
    let script = r#""$0" 32; : >ready; while sleep 0.05; do :; done"#;
    let mut slow =
        folder.command(&["record", "--out", "o/slow.wgr", "--", "sh", "-c", script, &relu]);
    let mut child = slow.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    wait_until(|| folder.path("ready").exists());
    let record =
        || folder.warpguard(&["record", "--out", "o/quick.wgr", "--", &relu, "32"]).success();
    record();
    assert_eq!(names(&folder.path("o")).len(), 2);
    child.kill().unwrap();
    child.wait().unwrap();
    record();
    assert_eq!(names(&folder.path("o")), ["quick.wgr"]);
}
