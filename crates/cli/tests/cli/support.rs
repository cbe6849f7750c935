//! Helpers that run `warpguard` in a temporary folder, and read its output and stored results.

use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use tempfile::TempDir;
use warpguard_protect::{Redundancy, Scheme};
use warpguard_testkit::{cached, cuda_libraries, program, root, tool};

/// Makes two tests of each function that takes a [`TestFolder`]: one on the CPU device, one on a GPU.
/// `+ scattered` after a name adds a third, with [`TestFolder::scattered`].
macro_rules! on_both_devices {
    ($($test:ident $(+ $constructor:ident)?),* $(,)?) => {$(
        mod $test {
            $(#[test]
            fn $constructor() {
                super::$test(&$crate::support::TestFolder::$constructor());
            })?

            #[test]
            fn cpu() {
                super::$test(&$crate::support::TestFolder::new("cpu"));
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn cuda() {
                super::$test(&$crate::support::TestFolder::new("cuda"));
            }
        }
    )*};
}
pub(crate) use on_both_devices;

/// A test's temporary folder, and the device that its commands use.
pub struct TestFolder {
    pub device: &'static str,
    /// Commands run in its subfolder `here`, so a test may use `..` too.
    temp_dir: TempDir,
    /// Numbers the outputs of `run` and `inject` together: `out0`, `run1.json` and so on.
    next_output: AtomicU32,
    /// Variables for the environment of its commands.
    environment: &'static [(&'static str, &'static str)],
}

/// How a command ended, and what it printed.
pub struct CommandOutput {
    /// The exit code, or -1 if a signal ended the command.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// One trial, as `results.sqlite` stores it.
#[derive(Debug, Clone, PartialEq)]
pub struct Row {
    pub id: String,
    pub outcome: String,
    pub launch: u64,
    pub block: Option<u64>,
    pub thread: Option<u64>,
    pub instruction: Option<String>,
    pub before: Option<u64>,
    pub after: Option<u64>,
    pub elements: u64,
    /// The largest absolute error, and the largest relative one.
    pub errors: [Option<f64>; 2],
    pub reason: Option<String>,
    /// These are missing in older results. The buffer comes with the element's index.
    pub layer: Option<String>,
    pub buffer: Option<(String, u64)>,
    pub wrong_samples: Option<u64>,
}

/// A finished campaign: its summary, its trials, and the folder that holds them.
pub struct Results {
    pub summary: Value,
    pub rows: Vec<Row>,
    pub folder: PathBuf,
}

pub fn path_string(path: PathBuf) -> String {
    path.into_os_string().into_string().unwrap()
}

/// Builds `source` so that it runs on both devices, and returns the program's path.
pub fn portable_program(source: &str) -> String {
    path_string(program(source, &["-cudart", "shared", "-lineinfo"]))
}

/// Like [`portable_program`], for a program that uses tensor cores.
pub fn ampere_program(source: &str) -> String {
    path_string(program(source, &["-cudart", "shared", "-arch=sm_80"]))
}

/// The flags for two and for three copies in every scheme.
pub fn every_protection() -> impl Iterator<Item = String> {
    let flags_for = |redundancy| {
        Scheme::ALL.iter().map(move |scheme| format!("--protect {redundancy} --scheme {scheme}"))
    };
    Redundancy::REPLICATED.iter().flat_map(flags_for)
}

/// Does `work` for each item, on up to four threads.
pub fn in_parallel<T: Send>(items: impl Iterator<Item = T> + Send, work: impl Fn(T) + Sync) {
    let items = std::sync::Mutex::new(items);
    let next = || items.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get().min(4) {
            scope.spawn(|| std::iter::from_fn(next).for_each(&work));
        }
    });
}

/// Polls until `condition` holds, and panics after two minutes.
#[track_caller]
pub fn wait_until(condition: impl Fn() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(120), "it never happens");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Builds `tests/programs/NAME.c` as a library for `LD_PRELOAD`.
pub fn preload_library(name: &str) -> PathBuf {
    let source = PathBuf::from(format!("tests/programs/{name}.c"));
    cached(&format!("{name}.so"), &[&source], &[], |output| {
        let mut command = Command::new(tool(&["cc"]));
        command.args(["-shared", "-fPIC", "-o"]).arg(output).arg(&source).arg("-ldl");
        command
    })
}

/// Makes `command` and its children fail at one step of writing a checkpoint.
///
/// `failure` is `KIND STEP RANK`, as `tests/programs/saboteur.c` explains. If it is empty, nothing fails.
pub fn with_checkpoint_failure<'a>(command: &'a mut Command, failure: &str) -> &'a mut Command {
    command.env("LD_PRELOAD", preload_library("saboteur")).env("SABOTAGE", failure)
}

/// Settings that speed up Open MPI. They save a second of waiting after each kill, and each rank's
/// search for networks and cards.
pub const FAST_MPI_ENV: [(&str, &str); 4] = [
    ("OMPI_MCA_odls_base_sigkill_timeout", "0"),
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_btl", "^openib,ofi,tcp,uct"),
    ("HWLOC_COMPONENTS", "-pci,-linux:pci,-linux:io,-opencl,-gl"),
];

/// A command for `program` with the environment and the working folder of `original`.
pub fn command_like(original: &Command, program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.envs(original.get_envs().filter_map(|(name, value)| Some((name, value?))));
    original.get_current_dir().inspect(|folder| _ = command.current_dir(folder));
    command
}

/// A command that runs `original` under `mpirun`, with this many ranks.
pub fn mpirun(ranks: &str, original: &Command) -> Command {
    let mut command = command_like(original, tool(&["mpirun"]));
    command
        .args(["--allow-run-as-root", "--oversubscribe", "-n", ranks])
        .arg(original.get_program())
        .args(original.get_args());
    command.envs(FAST_MPI_ENV);
    // Jobs that start at once would race for one temporary folder.
    original
        .get_current_dir()
        .inspect(|folder| _ = command.env("OMPI_MCA_orte_tmpdir_base", folder.join("..")));
    command.stdin(Stdio::null());
    command
}

pub fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

impl TestFolder {
    pub fn new(device: &'static str) -> TestFolder {
        // The name tests paths with spaces and with letters beyond ASCII.
        let temp_dir = tempfile::Builder::new().prefix("wörk desk ").tempdir().unwrap();
        fs::create_dir(temp_dir.path().join("here")).unwrap();
        TestFolder { device, temp_dir, next_output: AtomicU32::new(0), environment: &[] }
    }

    /// A folder whose commands use a CPU device that places and interleaves blocks at random.
    pub fn scattered() -> TestFolder {
        TestFolder::new("cpu").with(&[("WARPGUARD_SCATTER", "1")])
    }

    pub fn with(self, environment: &'static [(&str, &str)]) -> TestFolder {
        TestFolder { environment, ..self }
    }

    /// Another folder for the same device, whose commands treat every kernel as a black box.
    pub fn with_black_boxes(&self) -> TestFolder {
        TestFolder::new(self.device).with(&[("WARPGUARD_BLACK_BOX", ".")])
    }

    /// How many trials a test should run if each needs a process: `trials` on the CPU device, and
    /// five on a GPU. Only a few processes a second can start on a GPU, on any number of cores.
    pub fn process_trials(&self, trials: u64) -> u64 {
        if self.device == "cpu" { trials } else { 5 }
    }

    /// The path of `name` in the folder in which commands run.
    pub fn path(&self, name: &str) -> PathBuf {
        self.temp_dir.path().join("here").join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// Copies a file or a whole folder to `name`.
    pub fn copy_in(&self, from: &Path, name: &str) {
        assert!(
            Command::new("cp")
                .arg("-rT")
                .arg(from)
                .arg(self.path(name))
                .status()
                .unwrap()
                .success()
        );
    }

    /// Writes `known.toml`, which launches these kernels of `known.ptx` in blocks of 64 threads.
    /// Returns the file's name.
    pub fn known_workload(&self, kernels: &[&str], grid: &str) -> &'static str {
        fs::copy(root().join("crates/cli/tests/kernels/known.ptx"), self.path("known.ptx"))
            .unwrap();
        let launch = |name| {
            format!(
                "[[launch]]\nkernel = '{name}'\ngrid = {grid}\nblock = 64\nargs = ['in', 'out']\n"
            )
        };
        let buffers = "[buffers]\nin = { dtype = 'u32', shape = 64, fill = 'iota', start = 1 }\nout = { dtype = 'u32', shape = 192 }\n";
        self.write(
            "known.toml",
            format!(
                "ptx = 'known.ptx'\noutputs = ['out']\n{buffers}{}",
                kernels.iter().map(launch).collect::<String>()
            ),
        );
        "known.toml"
    }

    /// A `warpguard` command that runs in this folder. It gets `--device` if its subcommand takes that.
    pub fn command(&self, args: &[&str]) -> Command {
        let binary =
            std::env::var_os("WARPGUARD_BIN").unwrap_or(env!("CARGO_BIN_EXE_warpguard").into());
        let mut command = Command::new(binary);
        command.arg(args[0]).args(
            (!["ptx", "report", "merge", "checkpoint", "fti-config", "completions"]
                .contains(&args[0]))
            .then_some(["--device", self.device])
            .into_iter()
            .flatten(),
        );
        let libraries = [cuda_libraries()]
            .into_iter()
            .chain(std::env::var_os("LD_LIBRARY_PATH").map(PathBuf::from));
        let libraries: Vec<String> = libraries.map(path_string).collect();
        command
            .args(&args[1..])
            .current_dir(self.path(""))
            .env("LD_LIBRARY_PATH", libraries.join(":"))
            .envs(self.environment.iter().copied())
            .stdin(Stdio::null());
        command
    }

    /// Runs `warpguard` with `args`, and waits for it to end.
    pub fn warpguard(&self, args: &[&str]) -> CommandOutput {
        CommandOutput::of(&mut self.command(args))
    }

    /// Runs `warpguard run`, and returns its output and its summary (null if it wrote none).
    /// The summary goes to a file, so that standard output holds only what the program printed.
    pub fn run(&self, flags: &str, target: &[&str]) -> (CommandOutput, Value) {
        let name = format!("run{}.json", self.next_output.fetch_add(1, Ordering::Relaxed));
        let output =
            self.warpguard(&[&["run", "--summary", &name], &words(flags)[..], target].concat());
        let summary = fs::read(self.path(&name)).unwrap_or_default();
        (output, serde_json::from_slice(&summary).unwrap_or_default())
    }

    /// Runs a program that saves a checkpoint at each chance, is stopped then, and is started again.
    /// Returns the number of stops, and the output of the last run, which must succeed.
    pub fn run_with_stops(&self, flags: &str, program: &[&str]) -> (u32, CommandOutput) {
        let flags = format!("run --checkpoint saved --every 0s {flags} --");
        let next = || {
            let mut command = self.command(&[&words(&flags)[..], program].concat());
            CommandOutput::of(with_checkpoint_failure(&mut command, "term 0 0"))
        };
        let (stops, last) =
            (0..99).map(|stops| (stops, next())).find(|run| run.1.code != 75).unwrap();
        (stops, last.success())
    }

    /// Runs a campaign in a new subfolder. It must succeed.
    pub fn inject(&self, flags: &str, target: &[&str]) -> Results {
        let out = format!("out{}", self.next_output.fetch_add(1, Ordering::Relaxed));
        let output = self
            .warpguard(&[&["inject", "--json", "--out", &out], &words(flags)[..], target].concat());
        Results::read(&output.success().stdout, &self.path(&out))
    }
}

impl CommandOutput {
    /// Runs `command` to its end, and checks that nothing in it panicked.
    pub fn of(command: &mut Command) -> CommandOutput {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        assert!(!stderr.contains("panicked"), "{stderr}");
        CommandOutput { code: output.status.code().unwrap_or(-1), stdout, stderr }
    }

    /// Asserts that the command exited with 0.
    #[track_caller]
    pub fn success(self) -> CommandOutput {
        assert_eq!(self.code, 0, "{}", self.stderr);
        self
    }

    /// Asserts that the command exited with `code`, and that its standard error has all of `parts`.
    #[track_caller]
    pub fn assert_exit(&self, code: i32, parts: &[&str]) {
        assert_eq!(self.code, code, "{}", self.stderr);
        parts.iter().for_each(|part| {
            assert!(self.stderr.contains(part), "no `{part}` in: {}", self.stderr)
        });
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

/// Reads the trials that are stored in a campaign's folder, in order.
pub fn rows(folder: &Path) -> rusqlite::Result<Vec<Row>> {
    let flags = rusqlite::OpenFlags::SQLITE_OPEN_READ_WRITE;
    let database = rusqlite::Connection::open_with_flags(folder.join("results.sqlite"), flags)?;
    let hex = |text: Option<String>| text.map(|text| u64::from_str_radix(&text[2..], 16).unwrap());
    let mut query = database.prepare("SELECT * FROM trials ORDER BY trial")?;
    let rows = query.query_map([], |row| {
        Ok(Row {
            id: row.get("id")?,
            outcome: row.get("outcome")?,
            launch: row.get("launch")?,
            block: row.get("block")?,
            thread: row.get("thread")?,
            instruction: row.get("instruction")?,
            before: hex(row.get("value_before")?),
            after: hex(row.get("value_after")?),
            elements: row.get("elements")?,
            errors: [row.get("max_abs_error")?, row.get("max_rel_error")?],
            reason: row.get("reason")?,
            layer: row.get("layer").ok(),
            buffer: row.get("buffer").ok().zip(row.get("element").ok()),
            wrong_samples: row.get("wrong_samples").ok(),
        })
    });
    rows?.collect()
}

impl Results {
    /// `json` is the campaign's summary.
    pub fn read(json: &str, folder: &Path) -> Results {
        Results {
            summary: serde_json::from_str(json).unwrap(),
            rows: rows(folder).unwrap(),
            folder: folder.to_owned(),
        }
    }

    /// Counts the trials with this outcome, and checks that the summary has the same number.
    pub fn count(&self, outcome: &str) -> u64 {
        let stored = self.rows.iter().filter(|row| row.outcome == outcome).count() as u64;
        assert_eq!(self.summary["outcomes"][outcome], stored);
        stored
    }

    /// Asserts that the share of `outcome` is within four standard errors of `rate`.
    #[track_caller]
    pub fn assert_rate(&self, outcome: &str, rate: f64) {
        let trials = self.rows.len() as f64;
        let found = self.count(outcome) as f64 / trials;
        assert!(
            (found - rate).abs() <= 4.0 * (rate * (1.0 - rate) / trials).sqrt(),
            "{outcome}: {found}, not {rate}"
        );
    }

    /// Asserts that both campaigns injected the same faults, with the same outcomes.
    #[track_caller]
    pub fn assert_same_outcomes(&self, other: &Results) {
        assert_eq!(self.rows.len(), other.rows.len());
        let pairs = self.rows.iter().zip(&other.rows);
        let differing: Vec<_> =
            pairs.filter(|(a, b)| (&a.id, &a.outcome) != (&b.id, &b.outcome)).collect();
        assert!(
            differing.is_empty(),
            "{} of {} differ: {:#?}",
            differing.len(),
            self.rows.len(),
            &differing[..differing.len().min(3)]
        );
    }

    /// Asserts that the confidence intervals of the two SDC rates overlap.
    #[track_caller]
    pub fn assert_intervals_overlap(&self, other: &Results) {
        let ends = |results: &Results| {
            ["low", "high"].map(|end| results.summary["sdc_rate"][end].as_f64().unwrap())
        };
        let ([low, high], [other_low, other_high]) = (ends(self), ends(other));
        assert!(
            low <= other_high && other_low <= high,
            "{low}..{high} and {other_low}..{other_high}"
        );
    }
}

impl Row {
    /// The bits that the fault changed.
    pub fn flipped(&self) -> u64 {
        self.before.unwrap() ^ self.after.unwrap()
    }
}
