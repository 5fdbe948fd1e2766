//! One capture for each seed, under faults that the seed chooses. Then everything heals, and the promises are checked.
//!
//! `SIMULATION_SEED=N` repeats one seed, and `SIMULATION_SEEDS=N` runs that many. A seed fixes the faults and their
//! times. The product's own jitter and the order of tasks that wake together are left to chance.

mod faults;
mod promises;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use sliceprof_core::capture::{Timing, View};
use sliceprof_core::spec::Length;
use sliceprof_core::{Outcome, Spec, State};

use self::faults::Faults;
use super::profiler::Behaviour;
use super::time::{self, MILLISECOND, SECOND};
use super::{Outcomes, Rig, Setup, window};

/// CI runs them all. Anywhere else the first few hundred keep `cargo test` quick.
const SEEDS_IN_CI: u64 = 5000;
const SEEDS: u64 = 300;

fn setup(random: &mut SmallRng) -> Setup {
    Setup {
        hosts: *[1, 2, 2, 3].choose(random).unwrap(),
        relay: random.random_bool(0.4),
        timing: Timing { agent_grace: 3 * SECOND, delivery_timeout: 6 * SECOND, ..Timing::default() },
        latency: *[0, 0, 15, 40].choose(random).unwrap() * MILLISECOND,
        ..Setup::default()
    }
}

fn spec(random: &mut SmallRng) -> Spec {
    let lengths = [
        Length::Duration(600 * MILLISECOND),
        Length::Duration(2 * SECOND),
        Length::OpenEnded(3 * SECOND),
        Length::Steps { count: 4, max_step_time: Some(SECOND) },
    ];
    Spec {
        length: *lengths.choose(random).unwrap(),
        attempts: random.random_bool(0.3).then_some(2),
        export_timeout: Some(8 * SECOND),
        ..window(SECOND)
    }
}

/// The capture as it ended, unless the request was refused or its record wiped.
async fn simulate(seed: u64, with_faults: bool) -> Result<Option<View>, String> {
    use Behaviour::*;
    time::restart();
    let mut random = SmallRng::seed_from_u64(seed);
    let (rig, spec) = (Rig::start(setup(&mut random)).await, spec(&mut random));
    for host in &rig.hosts {
        host.profiler.export_in(*[0, 0, 1, 5].choose(&mut random).unwrap() * SECOND);
        host.link.set_redial(random.random_range(0..2000) * MILLISECOND);
        if with_faults && random.random_bool(0.12) {
            host.profiler.behave(*[Idle, Idle, Busy, Dead, Broken, Hung].choose(&mut random).unwrap());
        }
    }
    let mut faults = Faults::new(&rig, &spec, random);
    let accepted = tokio::sync::SetOnce::new();
    let submit = async { drop(rig.submit(spec.clone()).await.map(|id| accepted.set(id))) };
    let disturb = async {
        if with_faults {
            faults.run(&accepted).await;
        }
    };
    tokio::join!(submit, disturb);
    promises::check(&rig, &spec, accepted.get(), &faults.excuses).await
}

fn run(seed: u64, with_faults: bool) -> Option<View> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let simulation = std::panic::AssertUnwindSafe(|| runtime.block_on(simulate(seed, with_faults)));
    let result = std::panic::catch_unwind(simulation).unwrap_or_else(|_| Err("it panicked".into()));
    result.unwrap_or_else(|broken| panic!("{broken}\nrepeat with SIMULATION_SEED={seed} RIG_LOG=debug"))
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok()?.parse().ok()
}

#[test]
fn every_promise_holds_under_faults() {
    if let Some(seed) = setting("SIMULATION_SEED") {
        return println!("{:#?}", run(seed, true).map(|view| view.manifest));
    }
    let seeds = setting("SIMULATION_SEEDS").unwrap_or(std::env::var_os("CI").map_or(SEEDS, |_| SEEDS_IN_CI));
    let next = AtomicU64::new(0);
    let work = || {
        let seeds =
            std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|seed| *seed < seeds);
        seeds.filter_map(|seed| run(seed, true)).flat_map(|view| view.outcomes()).collect::<BTreeSet<_>>()
    };
    let seen: BTreeSet<_> = std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });

    // A simulation that never reaches an outcome says nothing about it.
    use Outcome::*;
    let all =
        [Captured, Empty, Busy, Unreachable, Missing, Late, Lost, TimedOut, Undelivered, Cancelled, Failed];
    assert!(seeds < SEEDS_IN_CI || seen == all.into(), "only {seen:?} were reached");
}

#[test]
fn with_no_fault_every_capture_succeeds() {
    for seed in 0..40 {
        let manifest = run(seed, false).unwrap().manifest;
        assert_eq!(manifest.state, State::Succeeded, "seed {seed}: {manifest:#?}");
    }
}
