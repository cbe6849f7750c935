//! What `--out` may replace, results that are damaged, and what a killed command leaves.

use crate::support::{Answer, Desk, await_that, portable, preloadable, rows, words};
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
fn no_command_replaces_a_file_of_the_users() {
    let desk = Desk::new("cpu");
    let workload = desk.known(&["low_byte"], "1");
    desk.ask(&words("inject -n 5 --shard 0/2 --out shard known.toml")).success();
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
            let path = desk.path("mine").join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, "{\"my\": \"own work\"}").unwrap();
            desk.ask(&words(&format!("{command} --out mine"))).fails(2, &[name, "another --out"]);
            assert_eq!(fs::read_to_string(&path).unwrap(), "{\"my\": \"own work\"}");
            fs::remove_dir_all(desk.path("mine")).unwrap();
        }
    }
    // Its own files it replaces, and a recording may be the target in its campaign's folder.
    fs::create_dir(desk.path("own")).unwrap();
    fs::copy(desk.path("shard/recording.wgr"), desk.path("own/recording.wgr")).unwrap();
    for command in ["inject -n 5", "profile", "simulate"].repeat(2) {
        desk.ask(&words(&format!("{command} --out own own/recording.wgr"))).success();
    }
    desk.ask(&["run", "--out", "own", workload]).success();
    let before = fs::read(desk.path("own/out.bin")).unwrap();
    desk.ask(&["run", "--out", "own", desk.known(&["clear"], "1")]).success();
    assert_ne!(fs::read(desk.path("own/out.bin")).unwrap(), before);
}

#[test]
fn each_buffer_is_saved_to_a_file_of_its_own() {
    let desk = Desk::new("cpu");
    let workload = fs::read_to_string(desk.path(desk.known(&["low_byte"], "1"))).unwrap();
    let buffers = ["a/b", "a_b", "a_b-2", "c/d"].iter().zip(1..).map(|(name, start)| {
        format!("'{name}' = {{ dtype = 'u8', shape = 1, fill = 'iota', start = {start} }}\n")
    });
    let workload = workload
        .replace("['out']", "['a/b', 'a_b', 'a_b-2', 'c/d']")
        .replace("[buffers]\n", &format!("[buffers]\n{}", String::from_iter(buffers)));
    desk.write("known.toml", workload);
    desk.ask(&words("run --out o known.toml")).fails(0, &["`a/b` is saved as o/a_b-3.bin"]);
    let saved = ["a_b-3", "a_b", "a_b-2", "c_d"].map(|own| desk.path(&format!("o/{own}.bin")));
    assert_eq!(saved.map(|path| fs::read(path).unwrap()).concat(), [1, 2, 3, 4]);
}

#[test]
fn a_flipped_bit_anywhere_in_the_results_is_refused_or_changes_nothing() {
    let desk = Desk::new("cpu");
    let good = desk.inject("-n 80", &[desk.known(&["low_byte"], "1")]).folder.join(Store::FILE);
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
    let (right, bytes, mut refused) = (read(&good).unwrap(), fs::read(&good).unwrap(), 0);
    // The headers of pages, and a sample of all else.
    for at in (0..bytes.len()).filter(|at| at % 4096 < 12 || at % 89 == 0) {
        let mut damaged = bytes.clone();
        damaged[at] ^= 1 << (at % 8);
        desk.write("damaged.sqlite", damaged);
        match read(&desk.path("damaged.sqlite")) {
            Ok(found) => assert!(found == right, "byte {at}"),
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 100, "{refused}");
}

#[test]
fn every_command_refuses_results_that_were_changed() {
    let desk = Desk::new("cpu");
    desk.known(&["low_byte"], "1");
    for (folder, change) in [
        ("a", "UPDATE trials SET elements = elements + 1 WHERE trial = 8"),
        ("b", "DELETE FROM trials WHERE trial = 8"),
        ("c", "UPDATE campaign SET value = '18' WHERE key = 'end'"),
    ] {
        let inject = format!("inject -n 20 --shard 0/2 --out {folder} known.toml");
        desk.ask(&words(&inject)).success();
        let database = rusqlite::Connection::open(desk.path(folder).join(Store::FILE)).unwrap();
        assert_eq!(database.execute(change, []), Ok(1));
        for line in [inject, format!("report {folder}"), format!("merge --out all {folder}")] {
            desk.ask(&words(&line)).fails(2, &["results.sqlite is damaged"]);
        }
        assert!(desk.path(folder).join("summary.json").exists());
    }
}

#[test]
fn without_locks_a_folder_serves_one_command_and_resumes_after_a_kill() {
    let desk = Desk::new("cpu");
    let (workload, library) = (desk.known(&["low_byte"], "2"), preloadable("no_locks"));
    let command = |line: &str| {
        let mut command = desk.command(&words(line));
        command.env("LD_PRELOAD", &library);
        command
    };
    let ask = |line: &str| Answer::of(&mut command(line));
    let mut endless = command("inject -n 100000000 --out o known.toml");
    let mut child = endless.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    await_that(|| desk.path("o/results.sqlite").metadata().is_ok_and(|data| data.len() > 100_000));
    ask("inject -n 300 --out o known.toml").fails(2, &["another command is using o"]);
    ask("report o").fails(2, &["another command is using o"]);
    child.kill().unwrap();
    child.wait().unwrap();
    ask("inject -n 300 --out o known.toml").success();
    assert_eq!(rows(&desk.path("o")).unwrap()[..300], desk.inject("-n 300", &[workload]).rows);
    ask("merge --out merged o").success();
    assert!(!names(&desk.path("o")).iter().any(|name| name.starts_with('.')));
}

#[test]
fn a_killed_commands_draft_is_cleared_by_the_next_and_a_running_ones_is_not() {
    let (desk, relu) = (Desk::new("cpu"), portable("examples/relu.cu"));
    let script = r#""$0" 32; : >ready; while sleep 0.05; do :; done"#;
    let mut slow =
        desk.command(&["record", "--out", "o/slow.wgr", "--", "sh", "-c", script, &relu]);
    let mut child = slow.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    await_that(|| desk.path("ready").exists());
    let record = || desk.ask(&["record", "--out", "o/quick.wgr", "--", &relu, "32"]).success();
    record();
    assert_eq!(names(&desk.path("o")).len(), 2);
    child.kill().unwrap();
    child.wait().unwrap();
    record();
    assert_eq!(names(&desk.path("o")), ["quick.wgr"]);
}
