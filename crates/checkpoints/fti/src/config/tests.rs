//! Tests of reading and rewriting FTI's configuration file.

use super::{Config, with_restart};
use std::time::Duration;
use warpguard_store::Result;

const PLAIN: &str = "[Basic]\nckpt_dir = a b\nglbl_dir = g\nmeta_dir = m\nckpt_l2 = 0.5\n[Restart]\nfailure = 0\nexec_id = NULL\n";

fn parse(text: &str) -> Result<Config> {
    Config::parse("c.fti", text)
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let plain = parse(PLAIN).unwrap();
    assert!(
        plain.folders[0].ends_with("a b") && plain.intervals[1] == Some(Duration::from_secs(30))
    );
    let decorated = PLAIN
        .replace("a b", "\"a b\" ; scratch")
        .replace("0.5", "0.5\t# often\nDcp_block_size=1024");
    for text in [
        PLAIN.replace('\n', "\r\n"),
        PLAIN.replace('\n', "\r"),
        format!("\u{feff}{PLAIN}"),
        PLAIN.replace("ckpt_", "  Ckpt_"),
        decorated,
    ] {
        assert_eq!(parse(&text).unwrap(), plain);
        let marked = String::from_utf8(with_restart(text.as_bytes(), 1, "e-1")).unwrap();
        assert_eq!(marked, text.replace("failure = 0", "failure = 1").replace("NULL", "e-1"));
    }
    let marked = with_restart(PLAIN.split("[Restart]").next().unwrap().as_bytes(), 2, "e");
    assert_eq!(parse(str::from_utf8(&marked).unwrap()).unwrap().restart, Some(("e".into(), 2)));
}

fn with_basic(lines: &str) -> Result<Config> {
    parse(&format!("{PLAIN}[ BASIC ]\n{lines}\n"))
}

#[test]
fn values_are_read_as_fti_reads_them() {
    // A switch as it is written, and whether that turns it on.
    for (value, is_on) in [
        ("true", true),
        ("Yes", true),
        ("1 // keep", true),
        ("on", true),
        ("no", false),
        ("False", false),
        ("off", false),
        ("", false),
    ] {
        let config =
            with_basic(&format!("keep_l4_ckpt = {value}\nkeep_last_ckpt = {value}")).unwrap();
        assert_eq!(
            (config.keep_global, config.keep_last, config.warnings.len()),
            (is_on, is_on, 0),
            "{value}"
        );
    }
    // An interval as it is written, the seconds that it means (0 for never), and the number of
    // warnings. The number is always in minutes, and may be hexadecimal or octal as in C: `0x10` is
    // 16, and `010` is 8. A backslash continues the line, which gives 12. Any unit other than
    // minutes is ignored with a warning.
    for (value, seconds, warnings) in [
        ("5 min", 300, 0),
        ("5// often", 300, 0),
        ("0x10", 960, 0),
        ("010", 480, 0),
        ("1\\\n2", 720, 0),
        ("1.5min", 90, 0),
        ("2 h", 120, 1),
        ("-1", 0, 0),
        ("never", 0, 0),
        ("", 0, 0),
    ] {
        let config = with_basic(&format!("ckpt_l1 = {value}")).unwrap();
        assert_eq!(
            (config.intervals[0].unwrap_or_default().as_secs(), config.warnings.len()),
            (seconds, warnings),
            "{value}"
        );
    }
}

#[test]
fn the_application_s_sections_are_neither_read_nor_rewritten() {
    let solver = "[solver]\nglbl_dir = results\nverbosity = high\nfailure = 0.5\nfree text\n";
    assert_eq!(parse(&format!("{PLAIN}{solver}")), parse(PLAIN));
    let marked = with_restart(format!("{PLAIN}{solver}").as_bytes(), 1, "e");
    assert!(marked.ends_with(format!("failure = 1\nexec_id = e\n{solver}").as_bytes()));
    let misplaced = parse(&format!("{PLAIN}head = 1")).unwrap();
    assert!(!misplaced.head && misplaced.warnings[0].contains("[basic]"));
}

#[test]
fn what_is_wrong_is_named_with_its_line() {
    // A wrong line, and a part of its error message. `with_basic` puts it on line 10.
    for (line, part) in [
        ("ckpt_io = 5", "HDF5"),
        ("keep_heads_alive = true", "heads that return"),
        ("ckpt_l1 = five", "minutes"),
        ("ckpt_l1 = 0,5", "minutes"),
        ("ckpt_l1 = nan", "minutes"),
        ("inline_l3 = 0", "head = 1"),
        ("head", "key = value"),
    ] {
        let error = with_basic(line).unwrap_err().0;
        assert!(error.starts_with("c.fti:10: ") && error.contains(part), "{error}");
    }
    assert!(
        parse(&format!("{PLAIN}exec_id = ../x\nfailure = 1"))
            .unwrap_err()
            .0
            .starts_with("c.fti:9: ")
    );
    assert!(with_basic("ckpt_11 = 3").unwrap().warnings[0].contains("did you mean `ckpt_l1`"));
    assert!(parse("").unwrap_err().0.contains("`ckpt_dir` is missing"));
}

#[test]
fn words_are_accepted_where_fti_accepts_them() {
    let words = "ckpt_io = posix\nenable_staging = yes\nmax_sync_intv = auto\nckpt_l1 = disabled\n[Restart]\nfailure = no";
    assert_eq!(with_basic(words), parse(PLAIN));
}
