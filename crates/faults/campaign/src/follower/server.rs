//! The follower's own side: measures its baseline, and then runs the trials that it is sent.

use super::{Ready, Replay, Reply, Request, Setup};
use crate::baseline::Baseline;
use crate::data::{Survey, survey};
use crate::launch_replay::{self, Rules};
use crate::metric::Metric;
use crate::slots::{Candidate, Event, Slots};
use crate::targets::kernel_sites;
use serde::de::DeserializeOwned;
use std::io::Write;
use std::sync::mpsc;
use warpguard_device::Device;
use warpguard_error::{Error, Result};
use warpguard_fault::{Evidence, Limits};
use warpguard_replay::{Machine, OpenCpu, Script};
use warpguard_results::Isolation;

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::Tool(format!("only a campaign can start this command: {cause}"))
}

fn receive<T: DeserializeOwned>() -> Result<T> {
    let mut line = String::new();
    std::io::stdin().read_line(&mut line).map_err(failed)?;
    serde_json::from_str(&line).map_err(failed)
}

fn send(reply: &Reply) -> Result<()> {
    let line = serde_json::to_string(reply).map_err(failed)? + "\n";
    std::io::stdout().write_all(line.as_bytes()).map_err(failed)
}

/// Ends the process at once, even while a kernel runs.
fn exit() -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(0) }
}

pub fn receive_setup() -> Result<Setup> {
    let mut setup: Setup = receive()?;
    setup.settings.typed_redux = setup.typed_redux;
    Ok(setup)
}

/// Serves the campaign that has started this process, and ends with it.
pub fn serve(setup: &Setup, loaded: Result<(&Script, Box<dyn Device>)>, open_cpu: OpenCpu) -> ! {
    let (sender, requests) = mpsc::channel();
    std::thread::spawn(move || {
        while receive::<Request>().is_ok_and(|request| sender.send(request).is_ok()) {}
        exit()
    });
    let machine = loaded.and_then(|(script, device)| {
        Machine::new(device, script, kernel_sites(script, &setup.settings)?, false)
    });
    let last = match machine {
        Err(error) => Reply::Failed(error),
        Ok(mut machine) => {
            let error = serve_on(&mut machine, setup, open_cpu, requests).err();
            let lost = machine.device.native().fault().map(Reply::Lost);
            std::mem::forget(machine);
            lost.or(error.map(Reply::Failed)).unwrap_or(Reply::Safe)
        }
    };
    _ = send(&last);
    exit()
}

fn serve_on(
    machine: &mut Machine,
    setup: &Setup,
    open_cpu: OpenCpu,
    requests: mpsc::Receiver<Request>,
) -> Result<()> {
    let (script, settings) = (machine.script, &setup.settings);
    machine.load_black_boxes()?;
    let file = setup.scratch.join(format!("reference-{}", std::process::id()));
    let mut baseline = Baseline::measure_with_black_boxes(machine, settings, &file)?;
    _ = std::fs::remove_file(file);
    let Survey { mut regions, guards, written } = survey(machine, &baseline, settings)?;
    if let Some(policy) = &settings.protection {
        baseline.add_protection(std::slice::from_mut(machine), policy, settings, open_cpu)?;
        regions.copies = baseline.copies(settings);
    }
    let metric = settings
        .metric
        .as_ref()
        .map(|command| Metric::start(command, script, &baseline))
        .transpose()?;
    let rules =
        Rules { baseline: &baseline, settings, metric: metric.as_ref(), guards: Some(&guards) };
    let protection = baseline.protection.as_ref().map(|protection| protection.summary.clone());
    let ready = Ready {
        regions: regions.clone(),
        notes: baseline.notes.clone(),
        protection,
        time: baseline.time,
    };
    let mut slots = Slots::new(machine, rules, &regions, written)?;
    send(&Reply::Ready(ready.into()))?;

    for request in requests {
        let candidates = request.iter().filter(|(.., is_suspect)| !is_suspect);
        let candidates: Vec<Candidate> =
            candidates.map(|&(number, fault, _)| Candidate { number, fault }).collect();
        let mut is_done = vec![false; request.last().map_or(0, |(number, ..)| number + 1)];
        let mut tell = |event| match event {
            Event::Running(trials, copies) => send(&Reply::Together(trials, copies)),
            Event::Survived => send(&Reply::Safe),
            Event::Done(trials) => {
                trials.iter().for_each(|(number, _)| is_done[*number] = true);
                let replay = |(number, (evidence, ending))| {
                    (number, Replay { evidence, ending, path: Isolation::Parallel })
                };
                send(&Reply::Done(trials.into_iter().map(replay).collect()))
            }
        };
        slots.as_mut().map_or(Ok(()), |slots| slots.run(machine, &candidates, &mut tell))?;
        for (number, fault, _) in request.into_iter().filter(|(number, ..)| !is_done[*number]) {
            let damage =
                fault.is_in_data().then(|| regions.damage(settings, &fault)).transpose()?;
            machine.seek(fault.launch as usize, Limits::fault_free(settings.max_steps))?;
            let watch =
                &mut |evidence: Option<&Evidence>| {
                    send(&evidence.map_or(Reply::Safe, |evidence| {
                        Reply::Alone(number, evidence.clone().into())
                    }))
                };
            let (evidence, ending) =
                launch_replay::replay(machine, rules, (&fault, damage.as_ref()), watch)?;
            machine.device.synchronize()?;
            send(&Reply::Done(vec![(
                number,
                Replay { evidence, ending, path: Isolation::Launch },
            )]))?;
        }
    }
    Ok(())
}
