use super::*;

const RULE: SlowStepRule =
    SlowStepRule { factor: 2.0, sustain: 5, cooldown: Duration::ZERO, budget: 100, window: None };
const TRACED: u64 = 0;

/// Plays runs of `(steps, milliseconds each)`, and gives the steps that triggered.
fn play(mut detector: Detector, rule: SlowStepRule, runs: &[(usize, u64)]) -> Vec<(i64, Slowdown)> {
    let mut now = RefInstant::default();
    let times = runs.iter().flat_map(|(count, ms)| std::iter::repeat_n(*ms, *count));
    let observe = |(step, ms)| {
        if ms == TRACED {
            detector.skip();
            return None;
        }
        now = now + Duration::from_millis(ms);
        Some((step, detector.observe(&rule, now, step, Duration::from_millis(ms))?))
    };
    (0..).zip(times).filter_map(observe).collect()
}

fn triggers(rule: SlowStepRule, runs: &[(usize, u64)]) -> Vec<i64> {
    play(Detector::default(), rule, runs).into_iter().map(|(step, _)| step).collect()
}

#[test]
fn a_slowdown_gives_one_capture_that_says_why() {
    let why = "slow steps: 5 in a row took over 2 times the median of 100 ms; step 54 took 300 ms".into();
    let slowdown = Slowdown { why, window: Duration::from_millis(1500) };
    assert_eq!(play(Detector::default(), RULE, &[(50, 100), (500, 300)]), [(54, slowdown)]);
}

#[test]
fn compilation_checkpoints_and_drift_trigger_nothing() {
    assert_eq!(triggers(RULE, &[(2, 1), (7, 9000), (50, 100), (4, 9000), (1, 100), (4, 9000)]), []);
    assert_eq!(triggers(RULE, &[(100, 100), (100, 150), (100, 220), (100, 400)]), []);
}

#[test]
fn a_dispatch_that_jitters_by_under_a_millisecond_is_no_slowdown() {
    let is_triggered = |slow_us| {
        let mut detector = Detector::default();
        (0..60).any(|step| {
            let time = Duration::from_micros(if step < 50 { 25 } else { slow_us });
            detector.observe(&RULE, RefInstant::default(), step, time).is_some()
        })
    };
    assert_eq!([191, 1024, 1025].map(is_triggered), [false, false, true]);
}

#[test]
fn a_long_sustain_is_not_defeated_by_its_own_slow_steps() {
    assert_eq!(triggers(SlowStepRule { sustain: 200, ..RULE }, &[(10, 100), (300, 300)]), [209]);
}

#[test]
fn traced_steps_neither_make_a_slowdown_nor_end_one() {
    assert_eq!(triggers(RULE, &[(50, 100), (4, 300), (9, TRACED), (4, 300)]), []);
    assert_eq!(triggers(RULE, &[(50, 100), (5, 300), (9, TRACED), (20, 300)]), [54]);
}

#[test]
fn a_slowdown_within_the_cooldown_is_captured_only_if_it_outlasts_it() {
    let rule = SlowStepRule { cooldown: Duration::from_secs(10), ..RULE };
    assert_eq!(triggers(rule, &[(100, 100), (5, 300), (10, 100), (5, 300), (10, 100)]), [104]);
    assert_eq!(triggers(rule, &[(100, 100), (5, 300), (10, 100), (40, 300)]), [104, 144]);
}

#[test]
fn the_budget_counts_earlier_captures_and_returns_after_a_day() {
    let (rule, episodes) = (SlowStepRule { budget: 2, ..RULE }, [(50, 100), (5, 300)].repeat(4));
    assert_eq!(triggers(rule, &episodes), [54, 109]);
    let earlier = |age| Detector::new(vec![RefInstant::default() - age]);
    assert_eq!(play(earlier(BUDGET_PERIOD / 2), rule, &episodes).len(), 1);
    assert_eq!(play(earlier(BUDGET_PERIOD), rule, &episodes).len(), 2);
}

#[test]
fn a_rule_that_could_never_or_always_fire_is_refused() {
    for (rule, word) in [
        (SlowStepRule { factor: 1.0, ..RULE }, "factor"),
        (SlowStepRule { factor: f64::NAN, ..RULE }, "factor"),
        (SlowStepRule { sustain: 0, ..RULE }, "sustain"),
        (SlowStepRule { budget: 0, ..RULE }, "budget"),
    ] {
        assert!(rule.checked().unwrap_err().message.contains(word), "{word}");
    }
}

/// A loop that dispatches in `host` ms, runs at most 32 steps ahead, and waits at every `every`th step.
/// The times vary by up to a tenth.
fn asynchronous(every: usize, host: u64, device: impl Fn(usize) -> u64, steps: usize) -> Vec<(usize, u64)> {
    let (mut now, mut ends) = (0, Vec::<u64>::new());
    let time = |step: usize| {
        let began = now;
        now = (now + host).max(step.checked_sub(32).map_or(0, |queued| ends[queued]));
        let noise = 95 + (step as u64).pow(2) * 7 % 11;
        ends.push(now.max(ends.last().copied().unwrap_or(0)) + device(step) * noise / 100);
        if step.is_multiple_of(every) {
            now = ends[step];
        }
        (1, now - began)
    };
    (0..steps).map(time).collect()
}

const LOOPS: [(usize, u64); 10] =
    [(2, 1), (3, 1), (10, 1), (10, 40), (10, 180), (20, 40), (45, 1), (50, 1), (100, 1), (1000, 1)];

#[test]
fn the_rhythm_of_waits_evaluations_and_checkpoints_triggers_nothing() {
    let device = |step: usize| match step {
        0 => 60_000,
        _ if step.is_multiple_of(700) => 30_000,
        _ if step.is_multiple_of(200) => 9000,
        _ => 300,
    };
    for (every, host) in LOOPS {
        assert_eq!(triggers(RULE, &asynchronous(every, host, device, 4000)), [], "{every} {host}");
    }
}

#[test]
fn slow_devices_give_one_capture_however_seldom_the_loop_waits() {
    for (every, host) in LOOPS {
        let from = (5 * every).max(83);
        let device = |step| if step < from { 300 } else { 750 };
        let fired =
            play(Detector::default(), RULE, &asynchronous(every, host, device, from + 8 * every + 200));
        let [(step, slowdown)] = &fired[..] else { panic!("{every} {host}: {fired:?}") };
        assert!((from..from + 4 * every + 6).contains(&(*step as usize)), "{every} {host}: {step}");
        assert!((3.0..4.2).contains(&slowdown.window.as_secs_f64()), "{every} {host}: {slowdown:?}");
    }
}

#[test]
fn slow_input_counts_only_once_it_holds_the_devices_up() {
    let with_input =
        |host| [asynchronous(10, 1, |_| 300, 101), asynchronous(10, host, |_| 300, 100)].concat();
    assert_eq!(triggers(RULE, &with_input(200)), []);
    assert_eq!(triggers(RULE, &with_input(900)), [104]);
}

#[test]
fn slow_steps_that_are_counted_afresh_trigger_nothing_but_a_later_slowdown_does() {
    let (train, evaluate, resume) = ((0..200, 100), (0..30, 400), (200..300, 100));
    let runs = [train, evaluate, resume, (250..256, 900), (256..280, 100), (280..290, 300)];
    let mut detector = Detector::default();
    let mut steps =
        runs.into_iter().flat_map(|(steps, ms)| steps.map(move |step| (step, Duration::from_millis(ms))));
    let fired =
        steps.find(|(step, time)| detector.observe(&RULE, RefInstant::default(), *step, *time).is_some());
    assert_eq!(fired, Some((284, Duration::from_millis(300))));
}

#[test]
fn an_unasked_window_traces_only_the_devices_that_are_known_to_bear_it() {
    let device_levels =
        ["cpu", "tpu", "gpu", "cuda", ""].map(|platform| unasked_tracer(platform).device_level());
    assert_eq!(device_levels, [1, 1, 0, 0, 0]);
    assert_eq!(unasked_tracer("tpu").advanced["tpu_num_sparse_cores_to_trace"], Setting::Int(1));
    // CUDA's tracer refuses a TPU's settings.
    assert!(unasked_tracer("gpu").advanced.is_empty());
}
