//! Launches that aren't covered, with a closure in the place of a driver.

use std::cell::Cell;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use warpguard_cpu::CpuDevice;
use warpguard_device::Device;
use warpguard_protocol::{Board, Checkpointing};
use warpguard_restart::{Checkpointer, ProcessContext, prepare_run};
use warpguard_runtime::{Error, Extent, Kind, Platform, Region, Result, Runtime, Side, Stop};

struct Cpu(CpuDevice);

impl Platform for Cpu {
    fn device(&self) -> &dyn Device {
        &self.0
    }
}

/// Each launch adds 1 on the device and 2 in managed memory. Gives how many ran, and what the host saw after each.
fn run(folder: &Path, stateless: &str, launches: u8) -> Result<(u8, Vec<u8>)> {
    let settings = Checkpointing {
        folder: folder.into(),
        every: Some(Duration::ZERO),
        quantum: Duration::ZERO,
        stateless: Some(stateless.into()),
        is_rehearsal: false,
        command: Vec::new(),
    };
    let board = Box::leak(Box::new(Board::open(folder).unwrap()));
    prepare_run(folder, folder).unwrap();
    let surroundings =
        ProcessContext { exchange: folder, board, threads: 1, note: drop, obstacle: || None };
    let supervisor = Checkpointer::new(&settings, None, surroundings).unwrap();
    let cpu = Arc::new(Cpu(CpuDevice::in_place(1).unwrap()));
    let mut runtime = Runtime::new(cpu.clone(), Some(Box::new(supervisor)))?;
    let buffers = [runtime.allocate(1, Kind::Device)?, runtime.allocate(1, Kind::Managed)?];
    let (ran, mut seen) = (Cell::new(0), Vec::new());
    for _ in 0..launches {
        runtime.opaque("library", "a test", || {
            for (address, step) in buffers.into_iter().zip(1..) {
                let mut value = [0];
                cpu.0.read(address, &mut value)?;
                cpu.0.write(address, &[value[0] + step])?;
            }
            Ok(ran.replace(ran.get() + 1).into())
        })?;
        for address in buffers {
            let mut value = 0u8;
            let [to, from] =
                [&raw mut value as u64, address].map(|address| Region::linear(Side::Any, address));
            // SAFETY: the host's end is one byte of ours.
            unsafe { runtime.copy(to, from, Extent::linear(1)) }?;
            seen.push(value);
        }
        runtime.between_calls()?;
    }
    Ok((ran.get(), seen))
}

#[test]
fn they_need_the_user_s_word_and_don_t_run_again() {
    let folder = tempfile::tempdir().unwrap();
    let refused = run(folder.path(), "other", 1);
    assert!(matches!(refused, Err(Error::Stop(Stop::Refused(why))) if why.contains("--stateless")));
    assert_eq!(run(folder.path(), "lib", 2), Ok((2, vec![1, 2, 2, 4])));
    assert_eq!(run(folder.path(), "lib", 3), Ok((1, vec![1, 2, 2, 4, 3, 6])));
}
