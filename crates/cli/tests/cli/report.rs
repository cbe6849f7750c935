//! Reports, as a browser shows them, and the export of trials.

use crate::support::{TestFolder, portable_program, rows};
use serde_json::{Value, json};
use std::fs;
use std::process::Command;

const ARGUMENT: &str = "<img src=x onerror=\"document.title='run'\">";

/// Opens `page` in a headless browser, and returns what the browser prints.
fn browser(folder: &TestFolder, page: &str, flags: &[&str]) -> String {
    let mut command =
        Command::new(warpguard_testkit::tool(&["chromium", "chromium-browser", "google-chrome"]));
    command.args([
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--window-size=1700,900",
    ]);
    command
        .arg(format!("--user-data-dir={}", folder.path("browser").display()))
        .args(flags)
        .arg(folder.path(page));
    let output = command.current_dir(folder.path("")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// What `report.js` finds in a report.
fn inspect(folder: &TestFolder, report: &str, dark: bool) -> Value {
    let page = fs::read_to_string(folder.path(report)).unwrap();
    folder.write("probe.html", format!("{page}<script>{{{}}}</script>", include_str!("report.js")));
    let scheme = format!("--blink-settings=preferredColorScheme={}", u8::from(!dark));
    let shown = browser(folder, "probe.html", &["--dump-dom", &scheme]);
    let hex = shown.split_once("FOUND ").unwrap().1.split_once(" END").unwrap().0;
    let bytes =
        (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap());
    serde_json::from_slice(&bytes.collect::<Vec<_>>()).unwrap()
}

fn any_contains(list: &Value, part: &str) -> bool {
    list.as_array().unwrap().iter().any(|item| item.as_str().unwrap().contains(part))
}

#[test]
fn a_browser_shows_markup_as_text_and_sorts() {
    let (folder, program) = (TestFolder::new("cpu"), portable_program("tests/programs/markup.cu"));
    let target = ["--", &program, ARGUMENT];
    let results = folder.inject("-n 400", &target);
    folder
        .warpguard(
            &[&["harden", "-n", "400", "--scheme", "auto", "--out", "<b>"], &target[..]].concat(),
        )
        .success();

    let alone = inspect(&folder, "out0/report.html", false);
    let rate = 100.0 * results.summary["sdc_rate"]["estimate"].as_f64().unwrap();
    assert!(
        alone["verdicts"][0]
            .as_str()
            .unwrap()
            .starts_with(&format!("{rate:.1}% of faults corrupt"))
    );
    let trials = |at: usize| results.summary["kernels"][at]["trials"].as_u64().unwrap();
    let (few, many) = (trials(0).min(trials(1)).to_string(), trials(0).max(trials(1)).to_string());
    let sorts =
        json!([["busy", "tagged<script>"], ["tagged<script>", "busy"], [many, few], [few, many]]);
    assert_eq!(alone["sorts"], sorts);

    folder.warpguard(&["report", "out0", "<b>"]).success();
    let both = inspect(&folder, "report.html", true);
    assert!(
        both["verdicts"][1]
            .as_str()
            .unwrap()
            .starts_with("Protecting 2 of 2 kernels removes 100.0%")
    );
    assert!(both["lefts"][1].as_f64().unwrap() > both["lefts"][0].as_f64().unwrap() + 500.0);
    for chart in ["by bit", "relative error", "Corruptions removed", "each copy of a block"] {
        assert!(any_contains(&both["charts"], chart), "{chart}");
    }
    for page in [&alone, &both] {
        assert_eq!(
            [&page["scripts"], &page["loads"], &page["overflows"]],
            [&json!(2), &json!(0), &json!(false)]
        );
        assert!(page["title"].as_str().unwrap().contains("<img src=x"));
        assert!(any_contains(
            &page["lines"],
            "// </code></td><script>document.title = \"run\"</script> &amp;"
        ));
        assert!(
            page["shades"].as_u64() > Some(2) && any_contains(&page["sections"], "Not covered")
        );
        // A shell gives the program's argument back whole.
        let script = format!(
            "warpguard() {{ for last; do :; done; printf %s \"$last\"; }}; {}",
            page["commands"][0].as_str().unwrap()
        );
        let echoed =
            Command::new("sh").args(["-c", &script]).current_dir(folder.path("")).output().unwrap();
        assert_eq!(echoed.stdout, ARGUMENT.as_bytes());
    }
    let text_is_lighter = |page: &Value| page["colours"][0].as_u64() > page["colours"][1].as_u64();
    assert_eq!([text_is_lighter(&alone), text_is_lighter(&both)], [false, true]);
    browser(&folder, "report.html", &["--print-to-pdf=report.pdf"]);
    assert!(fs::read(folder.path("report.pdf")).unwrap().starts_with(b"%PDF"));
}

#[test]
fn the_export_has_every_trial_and_no_formula() {
    let folder = TestFolder::new("cpu");
    folder
        .warpguard(&[
            "inject",
            "-n",
            "200",
            "--out",
            "=a,\"b",
            folder.known_workload(&["low_byte"], "1"),
        ])
        .success();
    let output = folder
        .warpguard(&["report", "=a,\"b", "--csv", "trials.csv", "--out", "deep/er", "--json"])
        .success();
    let printed = output.json();
    assert_eq!(
        json!([printed["report"], printed["csv"]]),
        json!(["deep/er/report.html", "trials.csv"])
    );
    assert!(
        fs::read_to_string(folder.path("deep/er/report.html")).unwrap().contains("PTX of low_byte")
    );
    let mut reader = csv::Reader::from_path(folder.path("trials.csv")).unwrap();
    assert_eq!(
        reader.headers().unwrap().iter().take(4).collect::<Vec<_>>(),
        ["campaign", "trial", "id", "outcome"]
    );
    let found: Vec<_> = reader
        .records()
        .map(|record| record.map(|record| [0, 2, 3].map(|at| record[at].to_owned())).unwrap())
        .collect();
    let stored = rows(&folder.path("=a,\"b")).unwrap().into_iter();
    assert_eq!(
        found,
        stored.map(|row| ["'=a,\"b".into(), row.id, row.outcome]).collect::<Vec<_>>()
    );
}

/// Turns results into those of version 1, whose rows can be changed unnoticed.
fn without_checksums(results: &crate::support::Results) -> rusqlite::Connection {
    let database = rusqlite::Connection::open(results.folder.join("results.sqlite")).unwrap();
    let change = "ALTER TABLE trials DROP checksum; ALTER TABLE campaign DROP checksum; PRAGMA user_version = 1";
    database.execute_batch(change).map(|()| database).unwrap()
}

#[test]
fn slow_a_million_trials_on_thousands_of_lines_stay_under_five_megabytes() {
    let folder = TestFolder::new("cpu");
    let results = folder.inject("-n 1000", &[folder.known_workload(&["low_byte"], "1")]);
    let database = without_checksums(&results);
    database
        .execute_batch(
            "CREATE TEMP TABLE more AS SELECT a.* FROM trials a, trials b WHERE b.trial > 0;
             UPDATE more SET trial = rowid + 999, ptx_line = rowid % 50000, kernel = 'k' || (rowid % 997);
             INSERT INTO trials SELECT * FROM more;
             UPDATE campaign SET value = json_set(value, '$.trials', 1000000, '$.outcomes',
                 (SELECT json_group_object(entry.key, 1000 * entry.value) FROM json_each(campaign.value, '$.outcomes') entry)
             ) WHERE key = 'summary';
             UPDATE campaign SET value = '1000000' WHERE key = 'end';",
        )
        .unwrap();
    folder.warpguard(&["report", "out0"]).success();
    let page = fs::read_to_string(folder.path("out0/report.html")).unwrap();
    assert!(page.len() < 5_000_000 && page.contains("PTX of k"), "{}", page.len());
    // Several threads read the trials, and each trial counts once.
    let lowest = "SELECT sum(outcome = 'sdc'), count(*) FROM trials WHERE width = 32
                  AND (instr('13579bdf', substr(value_before, -1)) > 0) != (instr('13579bdf', substr(value_after, -1)) > 0)";
    let (sdc, trials): (i64, i64) =
        database.query_row(lowest, [], |row| Ok((row.get(0)?, row.get(1)?))).unwrap();
    assert!(page.contains(&format!("bit 0: {sdc} of {trials} trials")), "{sdc} of {trials}");
}

#[test]
fn folders_that_hold_no_verdict_are_refused() {
    let folder = TestFolder::new("cpu");
    folder.warpguard(&["report", "nowhere"]).assert_exit(2, &["nowhere", "`inject` or `harden`"]);
    let results = folder.inject("-n 10", &[folder.known_workload(&["low_byte"], "1")]);
    folder.warpguard(&["report", "out0", "--csv", "no/such.csv"]).assert_exit(2, &["no/such.csv"]);
    folder
        .warpguard(&["report", "out0", "--out", "a.html", "--csv", "a.html"])
        .assert_exit(2, &["given for two things"]);
    for (text, part) in [("{", "harden.json"), ("{\"version\": 2}", "upgrade")] {
        folder.write("out0/harden.json", text);
        folder.warpguard(&["report", "out0"]).assert_exit(2, &[part]);
    }
    fs::remove_file(folder.path("out0/harden.json")).unwrap();
    let database = without_checksums(&results);
    database.execute("UPDATE campaign SET value = 'null' WHERE key = 'summary'", []).unwrap();
    folder.warpguard(&["report", "out0"]).assert_exit(2, &["unfinished"]);
}
