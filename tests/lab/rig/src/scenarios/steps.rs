//! `--steps`, on profilers whose steps take 200 ms.

use sliceprof_core::Spec;
use sliceprof_core::spec::Length;

use super::prelude::*;

#[tokio::test(start_paused = true)]
async fn the_first_window_holds_the_steps_asked_for_and_at_most_three_more_wherever_it_opens() {
    let rig = Rig::start(Setup::default()).await;
    for (count, offset) in [1, 5, 40].into_iter().flat_map(|count| [0, 70, 140].map(|ms| (count, ms))) {
        pass(offset * MILLISECOND).await;
        let length = Length::Steps { count, max_step_time: None };

        let manifest = rig.capture(Spec { length, ..window(SECOND) }).await.manifest;

        let held = manifest.common_steps.len() as u32;
        assert_eq!((manifest.state, manifest.attempts), (State::Succeeded, 1));
        assert!((count..=count + 3).contains(&held), "{held} steps for {count}");
    }
}
