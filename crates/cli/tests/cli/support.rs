//! A folder to work in, and the program's answers as values.

use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use tempfile::TempDir;
use warpguard_protect::{Redundancy, Scheme};
use warpguard_testkit::{cached, cuda_libraries, program, root, tool};

/// Makes two tests of each function that takes a [`Desk`]: one on the CPU device, one on a GPU.
/// `+ scattered` after a name adds one on [`Desk::scattered`].
macro_rules! on_both_devices {
    ($($test:ident $(+ $desk:ident)?),* $(,)?) => {$(
        mod $test {
            $(#[test]
            fn $desk() {
                super::$test(&$crate::support::Desk::$desk());
            })?

            #[test]
            fn cpu() {
                super::$test(&$crate::support::Desk::new("cpu"));
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn cuda() {
                super::$test(&$crate::support::Desk::new("cuda"));
            }
        }
    )*};
}
pub(crate) use on_both_devices;

pub struct Desk {
    pub device: &'static str,
    folder: TempDir,
    campaigns: AtomicU32,
    scatter: Option<u64>,
}

pub struct Answer {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// A row of the results.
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
    pub errors: [Option<f64>; 2],
    pub reason: Option<String>,
}

pub struct Results {
    pub summary: Value,
    pub rows: Vec<Row>,
    pub folder: PathBuf,
}

pub fn text(path: PathBuf) -> String {
    path.into_os_string().into_string().unwrap()
}

/// A build that runs on both devices.
pub fn portable(source: &str) -> String {
    text(program(source, &["-cudart", "shared", "-lineinfo"]))
}

/// The same, for a program that uses tensor cores.
pub fn for_ampere(source: &str) -> String {
    text(program(source, &["-cudart", "shared", "-arch=sm_80"]))
}

/// The flags for two and for three copies in every scheme.
pub fn every_protection() -> impl Iterator<Item = String> {
    let of =
        |own| Scheme::ALL.iter().map(move |scheme| format!("--protect {own} --scheme {scheme}"));
    Redundancy::REPLICATED.iter().flat_map(of)
}

/// Does `work` for each item, on all cores.
pub fn side_by_side<T: Send>(items: impl Iterator<Item = T> + Send, work: impl Fn(T) + Sync) {
    let items = std::sync::Mutex::new(items);
    let next = || items.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get().min(4) {
            scope.spawn(|| std::iter::from_fn(next).for_each(&work));
        }
    });
}

#[track_caller]
pub fn await_that(condition: impl Fn() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(120), "it never happens");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The library made of `tests/programs/NAME.c`.
pub fn preloadable(name: &str) -> PathBuf {
    let source = PathBuf::from(format!("tests/programs/{name}.c"));
    cached(&format!("{name}.so"), &[&source], &[], |output| {
        let mut command = Command::new(tool(&["cc"]));
        command.args(["-shared", "-fPIC", "-o"]).arg(output).arg(&source).arg("-ldl");
        command
    })
}

/// Makes `command` and its children suffer as `tests/programs/saboteur.c` says.
pub fn sabotage<'a>(command: &'a mut Command, order: &str) -> &'a mut Command {
    command.env("LD_PRELOAD", preloadable("saboteur")).env("SABOTAGE", order)
}

/// These save a second of waiting after each kill, and each rank's search for networks and cards.
pub const QUICK_MPI: [(&str, &str); 4] = [
    ("OMPI_MCA_odls_base_sigkill_timeout", "0"),
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_btl", "^openib,ofi,tcp,uct"),
    ("HWLOC_COMPONENTS", "-pci,-linux:pci,-linux:io,-opencl,-gl"),
];

/// A command for `program` with the variables and the folder of `own`.
pub fn in_place_of(own: &Command, program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.envs(own.get_envs().filter_map(|(name, value)| Some((name, value?))));
    own.get_current_dir().inspect(|own| _ = command.current_dir(own));
    command
}

/// Starts `own` as this many ranks.
pub fn mpirun(ranks: &str, own: &Command) -> Command {
    let mut command = in_place_of(own, tool(&["mpirun"]));
    command
        .args(["--allow-run-as-root", "--oversubscribe", "-n", ranks])
        .arg(own.get_program())
        .args(own.get_args());
    command.envs(QUICK_MPI);
    // Jobs that start at once would race for one temporary folder.
    own.get_current_dir()
        .inspect(|own| _ = command.env("OMPI_MCA_orte_tmpdir_base", own.join("..")));
    command.stdin(Stdio::null());
    command
}

pub fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

impl Desk {
    pub fn new(device: &'static str) -> Desk {
        let folder = tempfile::Builder::new().prefix("wörk desk ").tempdir().unwrap();
        fs::create_dir(folder.path().join("here")).unwrap();
        Desk { device, folder, campaigns: AtomicU32::new(0), scatter: None }
    }

    /// On a CPU device that places and interleaves blocks at random.
    pub fn scattered() -> Desk {
        Desk { scatter: Some(1), ..Desk::new("cpu") }
    }

    /// How many of these trials are to run in a process each. A GPU starts only a few a second, on any
    /// number of cores.
    pub fn in_processes(&self, trials: u64) -> u64 {
        if self.device == "cpu" { trials } else { 5 }
    }

    /// In the folder in which commands run.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join("here").join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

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

    /// Writes `known.toml`, which launches these kernels of `known.ptx` on 64 threads.
    pub fn known(&self, kernels: &[&str], grid: &str) -> &'static str {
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
        let libraries: Vec<String> = libraries.map(text).collect();
        command
            .args(&args[1..])
            .current_dir(self.path(""))
            .env("LD_LIBRARY_PATH", libraries.join(":"))
            .envs(self.scatter.map(|seed| ("WARPGUARD_SCATTER", seed.to_string())))
            .stdin(Stdio::null());
        command
    }

    pub fn ask(&self, args: &[&str]) -> Answer {
        Answer::of(&mut self.command(args))
    }

    /// A run whose summary goes to a file, so that standard output is the program's own.
    pub fn run(&self, flags: &str, target: &[&str]) -> (Answer, Value) {
        let name = format!("run{}.json", self.campaigns.fetch_add(1, Ordering::Relaxed));
        let answer = self.ask(&[&["run", "--summary", &name], &words(flags)[..], target].concat());
        let summary = fs::read(self.path(&name)).unwrap_or_default();
        (answer, serde_json::from_slice(&summary).unwrap_or_default())
    }

    /// A campaign that must succeed, in a folder of its own.
    pub fn inject(&self, flags: &str, target: &[&str]) -> Results {
        let out = format!("out{}", self.campaigns.fetch_add(1, Ordering::Relaxed));
        let answer =
            self.ask(&[&["inject", "--json", "--out", &out], &words(flags)[..], target].concat());
        Results::read(&answer.success().stdout, &self.path(&out))
    }
}

impl Answer {
    pub fn of(command: &mut Command) -> Answer {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        assert!(!stderr.contains("panicked"), "{stderr}");
        Answer { code: output.status.code().unwrap_or(-1), stdout, stderr }
    }

    #[track_caller]
    pub fn success(self) -> Answer {
        assert_eq!(self.code, 0, "{}", self.stderr);
        self
    }

    /// It ended with `code`, and its message has all of `parts`.
    #[track_caller]
    pub fn fails(&self, code: i32, parts: &[&str]) {
        assert_eq!(self.code, code, "{}", self.stderr);
        parts.iter().for_each(|part| {
            assert!(self.stderr.contains(part), "no `{part}` in: {}", self.stderr)
        });
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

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
        })
    });
    rows?.collect()
}

impl Results {
    pub fn read(json: &str, folder: &Path) -> Results {
        Results {
            summary: serde_json::from_str(json).unwrap(),
            rows: rows(folder).unwrap(),
            folder: folder.to_owned(),
        }
    }

    pub fn count(&self, outcome: &str) -> u64 {
        let stored = self.rows.iter().filter(|row| row.outcome == outcome).count() as u64;
        assert_eq!(self.summary["outcomes"][outcome], stored);
        stored
    }

    /// The share of `outcome` is within four standard errors of `rate`.
    #[track_caller]
    pub fn has_rate(&self, outcome: &str, rate: f64) {
        let trials = self.rows.len() as f64;
        let found = self.count(outcome) as f64 / trials;
        assert!(
            (found - rate).abs() <= 4.0 * (rate * (1.0 - rate) / trials).sqrt(),
            "{outcome}: {found}, not {rate}"
        );
    }

    /// The same faults had the same outcomes.
    #[track_caller]
    pub fn agrees_with(&self, other: &Results) {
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

    #[track_caller]
    pub fn overlaps(&self, other: &Results) {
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
