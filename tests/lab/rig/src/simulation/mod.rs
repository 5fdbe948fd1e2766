//! One capture for each seed, under faults that the seed chooses. Then everything heals, and the promises are checked.
//!
//! `SIMULATION_SEED=N` repeats one seed, and `SIMULATION_SEEDS=N` runs that many. A seed fixes the whole run: the
//! faults, the product's own ids and jitter, and the order of tasks that wake together.

mod chance;
mod faults;
mod promises;

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::process::Command;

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

/// Enough to reach every outcome. `benches/run simulation` runs thousands.
const SEEDS: u64 = 300;
const REACHED: &str = "reached: ";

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
    time::fix_origin();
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

/// The whole of a child process. It prints the manifest, and then a line for each target's outcome.
#[test]
#[ignore = "the other tests run it"]
fn child() {
    let Some(seed) = setting("SIMULATION_SEED") else { return };
    let with_faults = std::env::var_os("SIMULATION_WITHOUT_FAULTS").is_none();
    // Never dropped: that would wait for a blocking thread whose turn does not come.
    let simulation = move || ManuallyDrop::new(chance::runtime(seed)).block_on(simulate(seed, with_faults));
    if let Some(view) = std::thread::spawn(simulation).join().unwrap().unwrap() {
        assert!(with_faults || view.manifest.state == State::Succeeded, "{:#?}", view.manifest);
        println!("{:#?}", view.manifest);
        view.outcomes().iter().for_each(|outcome| println!("{REACHED}{outcome}"));
    }
    // Before the test runner prints how long it took.
    std::process::exit(0);
}

/// What one seed prints, in a process of its own.
fn run(seed: u64, settings: &[(&str, &str)]) -> String {
    let child = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "simulation::child", "--ignored", "--nocapture"])
        .env("SIMULATION_SEED", seed.to_string())
        .envs(settings.iter().copied())
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&[child.stdout, child.stderr].concat()).into_owned();
    assert!(child.status.success(), "{said}\nrepeat with SIMULATION_SEED={seed} RIG_LOG=debug");
    said
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok()?.parse().ok()
}

/// The results for so many seeds, from every core.
fn for_seeds<T: Send>(seeds: u64, each: impl Fn(u64) -> T + Sync) -> Vec<T> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let work = |first: usize| Vec::from_iter((first as u64..seeds).step_by(cores).map(&each));
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..cores).map(|first| scope.spawn(move || work(first))).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    })
}

#[test]
fn every_promise_holds_under_faults() {
    if let Some(seed) = setting("SIMULATION_SEED") {
        return println!("{}", run(seed, &[]));
    }
    let seeds = setting("SIMULATION_SEEDS").unwrap_or(SEEDS);
    let mut seen = BTreeMap::<_, u32>::new();
    for line in for_seeds(seeds, |seed| run(seed, &[])).iter().flat_map(|said| said.lines()) {
        if let Some(outcome) = line.strip_prefix(REACHED) {
            *seen.entry(outcome.to_owned()).or_default() += 1;
        }
    }
    println!("{seen:?}");

    // A simulation that never reaches an outcome says nothing about it.
    use Outcome::*;
    let all =
        [Captured, Empty, Busy, Unreachable, Missing, Late, Lost, TimedOut, Undelivered, Cancelled, Failed];
    assert!(seeds < SEEDS || all.iter().all(|outcome| seen.contains_key(&outcome.to_string())));
}

#[test]
fn with_no_fault_every_capture_succeeds() {
    for_seeds(40, |seed| run(seed, &[("SIMULATION_WITHOUT_FAULTS", "1")]));
}

#[test]
fn a_seed_fixes_every_log_line_and_every_frame_on_the_wire() {
    for_seeds(setting("SIMULATION_REPEATS").unwrap_or(12), |seed| {
        let [first, second] = [(); 2].map(|()| run(seed, &[("RIG_LOG", "debug,h2::codec=debug")]));
        assert!(first.contains("h2::codec"), "{first}");
        assert_eq!(first.lines().zip(second.lines()).find(|(a, b)| a != b), None, "seed {seed}");
        assert_eq!(first.len(), second.len(), "seed {seed}");
    });
}
