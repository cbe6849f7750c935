//! The hidden command with which a campaign starts its [follower](warpguard_campaign::follower).

use crate::devices;
use std::convert::Infallible;
use warpguard_campaign::follower::{receive_setup, serve};
use warpguard_error::Result;
use warpguard_recording::Recording;

/// Returns only if no campaign has started it.
pub fn follow() -> Result<Infallible> {
    let setup = receive_setup()?;
    let opened = Recording::open(&setup.recording).map_err(Into::into).and_then(|recording| {
        Ok((recording, devices::open_with(setup.device, setup.threads, true)?))
    });
    let (recording, device) =
        opened.unwrap_or_else(|error| serve(&setup, Err(error), devices::open_helper));
    match warpguard_campaign::script_for_faults(&recording, &setup.settings, || {
        Ok(device.info().clone())
    }) {
        Ok(script) => serve(&setup, Ok((&script, device)), devices::open_helper),
        Err(error) => serve(&setup, Err(error), devices::open_helper),
    }
}
