//! What real jobs on two cores cannot show: long waits, accelerators, lost hosts and thousands of ranks.

use sliceprof_trace::stacks::{Activity, Failure, Frame, ProcessState, Running, Source, Thread, Work};

use super::*;

fn thread(name: &str, activity: Activity, function: &str) -> Thread {
    let frame = |function: &str| Frame { function: function.into(), file: "/job/train.py".into(), line: 9 };
    let (is_stepping, frames) = (name == "MainThread", vec![frame(function), frame("main")]);
    Thread { name: Some(name.into()), is_stepping, activity, frames, ..Thread::default() }
}

fn rank(activity: Activity, function: &str) -> Stacks {
    Stacks {
        source: Source::Hook,
        state: ProcessState::Sleeping,
        compute_cpu: Some(0.0),
        platform: Some("cpu".into()),
        step: Some(19),
        step_time_ms: Some(300.0),
        idle_ms: Some(30e3),
        threads: vec![thread("MainThread", activity, function)],
        ..Stacks::default()
    }
}

fn waiter() -> Stacks {
    rank(Activity::WaitingOnJax, "step")
}

fn outside(function: &str) -> Stacks {
    rank(Activity::OutsideJax, function)
}

fn gone(gone_ms: f64) -> Stacks {
    Stacks { state: ProcessState::Gone, gone_ms: Some(gone_ms), ..Stacks::default() }
}

fn processes(all: impl IntoIterator<Item = Result<Stacks, Outcome>>) -> Vec<Process> {
    let process = |(rank, stacks)| Process { name: format!("w-{rank}"), rank: Some(rank), stacks };
    (0..).zip(all).map(process).collect()
}

/// The ranks at fault, if it is a hang.
fn hang_of(all: impl IntoIterator<Item = Result<Stacks, Outcome>>) -> Option<Vec<u32>> {
    let diagnosis = assess_stacks(&processes(all)).diagnosis;
    diagnosis.is_hang.then_some(diagnosis.ranks)
}

fn hang(all: [Stacks; 4]) -> Option<Vec<u32>> {
    hang_of(all.map(Ok))
}

#[test]
fn the_rarest_stack_is_not_blamed_among_ranks_that_all_wait() {
    assert_eq!(hang([rank(Activity::WaitingOnJax, "log"), waiter(), waiter(), waiter()]), Some(vec![]));
    assert_eq!(hang([rank(Activity::Unknown, "log"), waiter(), waiter(), waiter()]), Some(vec![]));
    assert_eq!(hang([waiter(), outside("load"), outside("load"), outside("load")]), Some(vec![1, 2, 3]));
    assert_eq!(hang([waiter(), outside("barrier"), outside("load"), outside("barrier")]), Some(vec![2]));
}

#[test]
fn a_rank_in_an_unknown_call_is_at_fault_only_if_it_has_no_run_to_wait_for() {
    let with = |runs| {
        let unknown = Stacks { unfinished_runs: Some(runs), ..rank(Activity::Unknown, "log") };
        hang([unknown, Stacks { unfinished_runs: Some(1), ..waiter() }, waiter(), waiter()])
    };
    assert_eq!((with(0), with(1)), (Some(vec![0]), Some(vec![])));
}

#[test]
fn cpu_use_is_a_sign_only_where_the_program_runs_on_the_cpu() {
    let on = |platform: &str, cores: [f64; 4]| {
        hang(cores.map(|cores| Stacks {
            platform: Some(platform.into()),
            compute_cpu: Some(cores),
            ..waiter()
        }))
    };
    assert_eq!(on("cpu", [0.0, 0.02, 1.0, 0.0]), Some(vec![2]));
    assert_eq!(on("cpu", [0.0, 0.08, 0.12, 0.0]), Some(vec![]));
    assert_eq!(on("cpu", [1.0; 4]), None);
    assert_eq!(on("tpu", [0.0, 0.0, 1.0, 0.0]), Some(vec![]));
    assert_eq!(on("gpu", [1.0; 4]), Some(vec![]));
}

#[test]
fn what_all_ranks_do_is_a_hang_after_ten_minutes_unless_a_compiler_is_at_work() {
    let late = |stacks| Stacks { idle_ms: Some(601e3), ..stacks };
    let polling = || [outside("poll"), outside("poll"), outside("load"), outside("poll")];
    assert_eq!((hang(polling()), hang(polling().map(late))), (None, Some(vec![2])));
    assert_eq!(hang([(); 4].map(|()| late(outside("write")))), Some(vec![]));
    let compiling = |cores| late(Stacks { compute_cpu: Some(cores), ..rank(Activity::Compiling, "step") });
    assert_eq!((hang([1.0; 4].map(compiling)), hang([0.0; 4].map(compiling))), (None, Some(vec![])));
}

#[test]
fn ranks_that_all_compile_are_not_hung_at_the_coordinators_limit() {
    let compiling = Stacks { stall_limit_ms: Some(5e3), ..rank(Activity::Compiling, "step") };
    assert_eq!(hang([(); 4].map(|()| compiling.clone())), None);
}

#[test]
fn a_rank_that_waits_for_a_core_is_at_work() {
    let starved = |stacks| Stacks { work: Some(Work { demand: 1.0, ..Work::default() }), ..stacks };
    let one = |stacks| hang([stacks, waiter(), waiter(), waiter()]);
    for stacks in [outside("tokenize"), rank(Activity::Compiling, "step")] {
        assert_eq!((one(stacks.clone()), one(starved(stacks))), (Some(vec![0]), None));
    }
}

#[test]
fn ranks_that_all_compute_in_a_native_call_hang_only_if_it_may_wait_for_a_device() {
    let all = |unfinished_runs| {
        let (platform, work) = (Some("tpu".into()), Some(Work { cpu: 1.0, ..Work::default() }));
        let busy = Stacks { platform, work, unfinished_runs, ..rank(Activity::Unknown, "tokenize") };
        hang([(); 4].map(|()| busy.clone()))
    };
    assert_eq!([Some(0), Some(1), None].map(all), [None, Some(vec![]), Some(vec![])]);
}

#[test]
fn ranks_that_finish_a_shared_task_first_do_not_make_culprits_of_the_rest() {
    let compiling = || rank(Activity::Compiling, "step");
    let barrier = || {
        let mut stacks = rank(Activity::WaitingOnJax, "save");
        let file = "/jax/experimental/multihost_utils.py".into();
        stacks.threads[0].frames.insert(0, Frame { file, ..Frame::default() });
        stacks
    };
    let first = |stacks| Stacks { step_time_ms: None, ..stacks };
    assert_eq!(hang([waiter(), waiter(), compiling(), waiter()].map(first)), None);
    let late = |stacks| Stacks { idle_ms: Some(601e3), ..stacks };
    assert_eq!(hang([outside("save"), barrier(), barrier(), barrier()].map(late)), Some(vec![0]));
    let writing =
        Stacks { work: Some(Work { bytes_per_second: 1 << 20, ..Work::default() }), ..outside("save") };
    assert_eq!(hang([writing, barrier(), barrier(), barrier()].map(late)), None);
    let looping = || rank(Activity::WaitingOnJax, "train_and_save");
    assert_eq!(hang([outside("train_and_save"), looping(), looping(), looping()]), Some(vec![0]));
    assert_eq!(hang([waiter(), compiling(), compiling(), compiling()]), None);
    assert_eq!(hang([outside("save"), barrier(), barrier(), barrier()]), None);
    assert_eq!(hang([outside("load"), barrier(), barrier(), barrier()]), Some(vec![0]));
    let finished = || Stacks { has_finished: true, ..waiter() };
    assert_eq!(hang([outside("upload"), finished(), finished(), finished()]), None);
    assert_eq!(hang([waiter(), waiter(), finished(), waiter()]), Some(vec![2]));
}

#[test]
fn what_all_ranks_wait_for_is_a_hang_at_the_coordinators_limit_unless_they_are_at_work() {
    let reading = |idle_ms, bytes_per_second| {
        let work = Some(Work { bytes_per_second, ..Work::default() });
        Stacks { idle_ms: Some(idle_ms), stall_limit_ms: Some(30e3), work, ..outside("read") }
    };
    let all = |stacks: Stacks| hang([(); 4].map(|()| stacks.clone()));
    assert_eq!(
        (all(reading(20e3, 0)), all(reading(31e3, 0)), all(reading(31e3, 1 << 20))),
        (None, Some(vec![]), None)
    );
    let one = |stacks| hang([stacks, waiter(), waiter(), waiter()]);
    assert_eq!((one(reading(31e3, 0)), one(reading(31e3, 1 << 20))), (Some(vec![0]), None));
    assert_eq!(hang_of([Ok(reading(31e3, 0))]), Some(vec![0]));
}

#[test]
fn a_rank_in_another_program_after_as_many_steps_is_named_unless_most_are() {
    let at = |is_main, main_runs| Stacks { running: Some(Running { is_main, main_runs }), ..waiter() };
    assert_eq!(hang([at(false, 41), at(true, 41), at(true, 41), at(true, 41)]), Some(vec![0]));
    assert_eq!(hang([at(false, 41), at(true, 41), at(false, 41), at(false, 41)]), Some(vec![]));
    assert_eq!(hang([at(false, 41), at(true, 40), at(true, 40), at(true, 40)]), Some(vec![]));
}

#[test]
fn a_target_without_a_file_is_suspect_only_when_no_other_is() {
    let with = |outcome, third| hang_of([Ok(waiter()), Err(outcome), Ok(third), Ok(waiter())]);
    assert_eq!(with(Outcome::Missing, outside("load")), Some(vec![2]));
    assert_eq!(with(Outcome::Missing, gone(9e3)), Some(vec![2]));
    assert_eq!(with(Outcome::Missing, Stacks { compute_cpu: Some(1.0), ..waiter() }), Some(vec![2]));
    assert_eq!(with(Outcome::Missing, waiter()), Some(vec![1]));
    assert_eq!(with(Outcome::Failed, waiter()), Some(vec![]));
}

#[test]
fn ranks_that_a_lost_peer_took_down_are_innocent() {
    let raised =
        |is_from_jax| Stacks { failure: Some(Failure { is_from_jax, ..Failure::default() }), ..waiter() };
    assert_eq!(hang([raised(true), gone(2e3), gone(9e3), waiter()]), Some(vec![2]));
    assert_eq!(hang([raised(true), raised(true), raised(false), waiter()]), Some(vec![2]));
    let dispatching = || Stacks { idle_ms: Some(20.0), ..outside("main") };
    assert_eq!(hang([raised(true), dispatching(), gone(2e3), dispatching()]), Some(vec![2]));
    assert_eq!(hang([raised(true), raised(true), waiter(), waiter()]), Some(vec![]));
}

#[test]
fn a_rank_whose_input_thread_waits_on_jax_is_a_waiter() {
    let fed_by = |activity| {
        let mut stacks = rank(Activity::WaitingOnThread, "next_batch");
        stacks.threads.push(thread("prefetch", activity, "feed"));
        stacks
    };
    assert_eq!(
        hang([fed_by(Activity::WaitingOnJax), waiter(), fed_by(Activity::OutsideJax), waiter()]),
        Some(vec![2])
    );
}

#[test]
fn silence_is_no_evidence_where_nothing_keeps_the_gil() {
    let read = || Stacks { source: Source::Outside, ..rank(Activity::Unknown, "step") };
    assert_eq!(hang([read(), waiter(), outside("load"), waiter()]), Some(vec![2]));
    let refused = Stacks { source: Source::None, threads: Vec::new(), ..waiter() };
    assert_eq!(hang([waiter(), refused, waiter(), waiter()]), Some(vec![1]));
}

#[test]
fn thousands_of_ranks_make_a_short_report_and_their_text_stays_text() {
    let stacks = |rank| Ok(if rank == 1000 { outside("<script>") } else { waiter() });
    let report = StacksReport::of("logs", &processes((0..2304).map(stacks)));
    let (text, mut page) = (report.to_string(), Vec::new());
    assert!(
        text.contains("Ranks 0-999, 1001-2303 (w-0, w-1, w-2 and 2300 more)") && text.len() < 1000,
        "{text}"
    );
    report.write_html(&mut page).unwrap();
    assert!(!String::from_utf8(page).unwrap().contains("<script>"));
}

#[test]
fn advice_on_a_stopped_process_gives_its_id() {
    let stopped = Stacks { state: ProcessState::Stopped, pid: Some(4321), ..outside("main") };
    let processes = processes([waiter(), stopped, waiter()].map(Ok));

    assert!(judge::judge(&standing::of_all(&processes)).advice.contains("`kill -CONT 4321`"));
}
