//! Power and energy, from NVML or from a Jetson's rails. Both measure more than one program.
//!
//! The first available source is used: NVML's energy counter, then a Jetson's INA3221 rail, then
//! NVML's power reading. The code for the rails is tested on a mock of sysfs.

use nvml_wrapper::Nvml;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use warpguard_device::DeviceInfo;
use warpguard_error::Result;

/// How long a run is repeated. NVML's counter moves about ten times a second.
const WINDOW: Duration = Duration::from_millis(1500);
/// Readings in this first part of the window still show what came before it, and are dropped.
const SETTLING: Duration = Duration::from_millis(300);
/// The same for NVML's power reading, which from Ampere on is the mean of the last second.
const AVERAGING: Duration = Duration::from_millis(1200);
/// The time between readings.
const INTERVAL: Duration = Duration::from_millis(5);

/// The power and energy of a run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Energy {
    /// What was read, for people.
    pub source: String,
    /// Whether it comes from samples of power, and not from a counter of energy.
    pub estimated: bool,
    pub watts: f64,
    /// The energy of one run, with its copies.
    pub joules: f64,
    pub runs: u64,
}

/// Something that measures a GPU's power or energy.
pub struct Meter {
    name: String,
    source: Source,
}

enum Source {
    /// NVML's counter of energy, with the GPU's PCI bus ID.
    Counter(Box<Nvml>, String),
    /// NVML's readings of power, with the same.
    Power(Box<Nvml>, String),
    /// A Jetson's power rail: the files whose numbers, with this factor, multiply to watts.
    Rail(Vec<PathBuf>, f64),
}

fn nvml() -> Option<Nvml> {
    Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init().ok()
}

/// The UUIDs of the GPUs that this process may use. Asking CUDA would fix which of them it sees.
pub fn gpu_ids() -> Vec<String> {
    let Some(nvml) = nvml() else { return Vec::new() };
    (0..nvml.device_count().unwrap_or(0))
        .filter_map(|index| nvml.device_by_index(index).ok()?.uuid().ok())
        .collect()
}

impl Meter {
    /// `None` where nothing measures this device.
    pub fn find(device: &DeviceInfo) -> Option<Meter> {
        let bus_id = device.bus_id.as_ref()?;
        let of_nvml = |name: &str, source: fn(Box<Nvml>, String) -> Source| {
            let nvml = nvml()?;
            Meter { name: name.into(), source: source(Box::new(nvml), bus_id.clone()) }
                .if_it_works()
        };
        of_nvml("NVML's energy counter", Source::Counter)
            .or_else(|| Meter::rail(Path::new("/sys/bus/i2c/drivers")))
            .or_else(|| of_nvml("NVML's power readings", Source::Power))
    }

    fn if_it_works(self) -> Option<Meter> {
        self.read().map(|_| self)
    }

    /// The rail that feeds the GPU, or else the whole module.
    fn rail(drivers: &Path) -> Option<Meter> {
        let mut rails = Vec::new();
        let root = glob::Pattern::escape(drivers.to_str()?);
        for pattern in ["ina3221/*/hwmon/*/in?_label", "ina3221x/*/iio*/rail_name_?"] {
            for label in glob::glob(&format!("{root}/{pattern}")).ok()?.flatten() {
                let (Ok(name), Some(file)) = (std::fs::read_to_string(&label), label.file_name())
                else {
                    continue;
                };
                let file = file.to_string_lossy();
                let beside = |name: String| label.with_file_name(name);
                let source = match file.strip_prefix("rail_name_") {
                    Some(n) => Source::Rail(vec![beside(format!("in_power{n}_input"))], 1e-3),
                    None => {
                        let parts = ["in", "curr"]
                            .map(|prefix| beside(format!("{prefix}{}_input", &file[2..3])));
                        Source::Rail(parts.into(), 1e-6)
                    }
                };
                rails.extend(
                    Meter { name: format!("the rail {}", name.trim()), source }.if_it_works(),
                );
            }
        }
        let named = |part: &str| rails.iter().position(|rail| rail.name.contains(part));
        named("GPU").or_else(|| named("_IN")).map(|at| rails.swap_remove(at))
    }

    /// One reading: joules for a counter, and else watts.
    fn read(&self) -> Option<f64> {
        match &self.source {
            Source::Counter(nvml, id) => Some(
                nvml.device_by_pci_bus_id(&**id).ok()?.total_energy_consumption().ok()? as f64
                    / 1e3,
            ),
            Source::Power(nvml, id) => {
                Some(f64::from(nvml.device_by_pci_bus_id(&**id).ok()?.power_usage().ok()?) / 1e3)
            }
            Source::Rail(files, factor) => {
                let number = |file| std::fs::read_to_string(file).ok()?.trim().parse::<f64>().ok();
                Some(factor * files.iter().map(number).product::<Option<f64>>()?)
            }
        }
    }

    /// Repeats `run` for long enough to measure it. Returns `None` if the meter gives too few
    /// readings.
    pub fn measure(&self, mut run: impl FnMut() -> Result<()>) -> Result<Option<Energy>> {
        let (started, done, mut runs) = (Instant::now(), AtomicBool::new(false), 0);
        let settling = if matches!(self.source, Source::Power(..)) { AVERAGING } else { SETTLING };
        let watch = || {
            let mut readings = Vec::new();
            while !done.load(Relaxed) {
                std::thread::sleep(INTERVAL);
                let reading = self.read().map(|value| (started.elapsed(), value));
                readings.extend(reading.filter(|(time, _)| *time > settling));
            }
            readings
        };
        let (result, took, readings) = std::thread::scope(|scope| {
            let (watcher, mut result) = (scope.spawn(watch), Ok(()));
            while result.is_ok() && started.elapsed() < WINDOW {
                (result, runs) = (run(), runs + 1);
            }
            let took = started.elapsed();
            done.store(true, Relaxed);
            (result, took, watcher.join().unwrap_or_default())
        });
        let estimated = !matches!(self.source, Source::Counter(..));
        let watts = if estimated { mean(&readings) } else { slope(&readings) };
        result.map(|()| {
            let joules = watts? * took.as_secs_f64() / runs as f64;
            Some(Energy { source: self.name.clone(), estimated, watts: watts?, joules, runs })
        })
    }
}

fn mean(readings: &[(Duration, f64)]) -> Option<f64> {
    let sum: f64 = readings.iter().map(|(_, value)| value).sum();
    (!readings.is_empty()).then(|| sum / readings.len() as f64)
}

/// The power that a counter of energy shows, from the first reading at which it moved to the last.
fn slope(readings: &[(Duration, f64)]) -> Option<f64> {
    let mut moves = readings.windows(2).filter(|pair| pair[0].1 != pair[1].1).map(|pair| pair[1]);
    let (first, last) = (moves.next()?, moves.next_back()?);
    Some((last.1 - first.1) / (last.0 - first.0).as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_coarse_counter_gives_the_power_between_its_steps() {
        // 250 W, shown every 100 ms.
        let reading = |ms: u64| (Duration::from_millis(ms), (ms / 100) as f64 * 25.0);
        let readings: Vec<_> = (30..990).step_by(5).map(reading).collect();
        assert_eq!(slope(&readings), Some(250.0));
        assert_eq!(slope(&readings[..30]), None);
    }

    #[test]
    fn a_jetson_s_rails_are_read_in_both_layouts() {
        let files = |list: &[(&str, &str)]| {
            let root = tempfile::tempdir().unwrap();
            for (name, text) in list {
                std::fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
                std::fs::write(root.path().join(name), format!("{text}\n")).unwrap();
            }
            root
        };
        let new = files(&[
            ("ina3221/7-0040/hwmon/hwmon5/in1_label", "VDD_IN"),
            ("ina3221/7-0040/hwmon/hwmon5/in1_input", "5000"),
            ("ina3221/7-0040/hwmon/hwmon5/curr1_input", "2000"),
            ("ina3221/7-0040/hwmon/hwmon5/in2_label", "VDD_CPU_GPU_CV"),
            ("ina3221/7-0040/hwmon/hwmon5/in2_input", "5000"),
            ("ina3221/7-0040/hwmon/hwmon5/curr2_input", "800"),
        ]);
        let energy = Meter::rail(new.path()).unwrap().measure(|| Ok(())).unwrap().unwrap();
        assert_eq!((&*energy.source, energy.estimated), ("the rail VDD_CPU_GPU_CV", true));
        assert!((energy.watts - 4.0).abs() < 1e-9 && energy.runs > 1);

        let old = files(&[
            ("ina3221x/6-0040/iio:device0/rail_name_0", "POM_5V_IN"),
            ("ina3221x/6-0040/iio:device0/in_power0_input", "2500"),
        ]);
        assert_eq!(Meter::rail(old.path()).unwrap().read(), Some(2.5));
        assert!(Meter::rail(files(&[]).path()).is_none());
    }
}
