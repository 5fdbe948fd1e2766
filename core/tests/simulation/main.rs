//! Drives the real state machine through crashes, partitions, reordering and clock steps, and checks the promises.
//!
//! `SIMULATION_SEED=N` repeats one seed; `SIMULATION_SEEDS=N` runs more than the usual 5,000.

#![cfg(test)]

mod host;
mod promises;
mod world;

use std::collections::BTreeSet;

use sliceprof_core::{Manifest, Outcome, State};

use crate::world::World;

fn run(seed: u64, with_faults: bool) -> Manifest {
    let mut world = World::new(seed, with_faults);
    world.run();
    promises::check(&world).unwrap_or_else(|broken| panic!("{broken}\nrepeat with SIMULATION_SEED={seed}"))
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok()?.parse().ok()
}

#[test]
fn every_promise_holds_under_faults() {
    if let Some(seed) = setting("SIMULATION_SEED") {
        return println!("{:#?}", run(seed, true));
    }
    let manifests = (0..setting("SIMULATION_SEEDS").unwrap_or(5000)).map(|seed| run(seed, true));
    let seen: BTreeSet<_> =
        manifests.flat_map(|manifest| manifest.targets).map(|target| target.outcome).collect();

    // A simulation that never reaches an outcome says nothing about it.
    use Outcome::*;
    let all =
        [Captured, Empty, Busy, Unreachable, Missing, Late, Lost, TimedOut, Undelivered, Cancelled, Failed];
    assert_eq!(seen, all.into());
}

#[test]
fn with_no_fault_every_capture_succeeds() {
    for seed in 0..100 {
        assert_eq!(run(seed, false).state, State::Succeeded, "seed {seed}");
    }
}
