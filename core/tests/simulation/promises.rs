//! The promises of docs/architecture.md, as far as they are the state machine's to keep.

use sliceprof_core::capture::Phase;
use sliceprof_core::{Manifest, Outcome, State};

use crate::world::World;

type Kept = Result<(), String>;

pub fn check(world: &World) -> Result<Manifest, String> {
    let manifest = world.saved.0.view(&world.saved.1).manifest;
    an_accepted_request_always_ends_with_an_outcome_for_every_target(world, &manifest)?;
    no_profiler_is_left_running(world)?;
    each_attempt_is_recorded_at_most_once(world, &manifest)?;
    captured_means_that_this_windows_file_is_stored(world, &manifest)?;
    a_spooled_trace_is_delivered_or_kept(world, &manifest)?;
    nothing_is_overwritten(world)?;
    Ok(manifest)
}

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Kept {
    if holds { Ok(()) } else { Err(otherwise()) }
}

fn an_accepted_request_always_ends_with_an_outcome_for_every_target(
    world: &World,
    manifest: &Manifest,
) -> Kept {
    require(world.saved.0.phase == Phase::Done, || format!("the capture is still {}", world.saved.0.phase))?;
    require(manifest.targets.len() == world.hosts.len(), || "a target is forgotten".into())?;
    for target in &manifest.targets {
        let is_explained = target.outcome == Outcome::Captured || target.message.is_some();
        require(is_explained, || format!("{} ended {} with no cause", target.name, target.outcome))?;
    }
    let is_whole = manifest.captured().count() == world.hosts.len();
    require(manifest.state != State::Succeeded || is_whole, || {
        "success is reported with hosts missing".into()
    })
}

fn no_profiler_is_left_running(world: &World) -> Kept {
    require(world.hosts.iter().all(|host| host.session.is_none()), || "a profiler is left running".into())
}

fn each_attempt_is_recorded_at_most_once(world: &World, manifest: &Manifest) -> Kept {
    require(manifest.attempts <= world.saved.0.request.spec.max_attempts(), || {
        "there were too many attempts".into()
    })?;
    world.hosts.iter().try_for_each(|host| {
        let windows = host.armed.iter().filter(|trace| !trace.probe).count();
        let is_once =
            host.armed.is_sorted_by(|a, b| a.round < b.round) && windows <= manifest.attempts as usize;
        require(is_once, || {
            format!("{} recorded {windows} windows in {} attempts", host.name, manifest.attempts)
        })
    })
}

fn captured_means_that_this_windows_file_is_stored(world: &World, manifest: &Manifest) -> Kept {
    for target in manifest.captured() {
        let is_stored = world
            .files
            .get(&target.name)
            .is_some_and(|file| file.round == world.saved.0.round && !file.probe);
        require(is_stored, || {
            format!("{} is captured, but its file is absent or of another window", target.name)
        })?;
    }
    let expected = manifest.captured().next().map(|_| manifest);
    require(world.manifest.as_ref() == expected, || "the logdir's manifest is not the capture's".into())
}

fn a_spooled_trace_is_delivered_or_kept(world: &World, manifest: &Manifest) -> Kept {
    let round = world.saved.0.round;
    let spooled = world
        .hosts
        .iter()
        .filter(|host| host.ever_spooled.contains(&round) && manifest.state != State::Cancelled);
    spooled.into_iter().try_for_each(|host| {
        let is_safe = world.files.contains_key(&host.name) || host.spool.contains_key(&round);
        require(is_safe, || format!("the spooled trace of {} is gone", host.name))
    })
}

fn nothing_is_overwritten(world: &World) -> Kept {
    require(world.overwritten.is_empty(), || format!("{:?} would be overwritten", world.overwritten))
}
