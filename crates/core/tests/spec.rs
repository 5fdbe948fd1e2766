//! What users type is read or refused, never a panic, and what is read can be written back.

#![cfg(test)]

use std::fmt::{Debug, Display};
use std::str::FromStr;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sliceprof_core::capture::ExpectedTarget;
use sliceprof_core::link::Declared;
use sliceprof_core::spec::{HostChoice, JobRef, Length, Limits, MinHosts, Setting};
use sliceprof_core::time::parse_duration;
use sliceprof_core::{Address, ApiError, Spec};

fn reads_back<T: FromStr<Err = ApiError> + Display + PartialEq + Debug>(text: &str) {
    match text.parse::<T>() {
        Ok(value) => assert_eq!(value.to_string().parse(), Ok(value)),
        Err(error) => assert!(error.message.contains([';', ' ']), "{error}"),
    }
}

/// Near misses find more than noise does.
fn typed() -> impl Strategy<Value = String> {
    let word = prop_oneof![
        "[0-9]{1,11}",
        "[-,:/=%. \\[\\]]",
        "(all|first|sample:|jobset|lws|selector|job=|rank=|size=|addr=|grpc://|ms|s|h|::1|e9|NaN|a)",
        "\\PC",
    ];
    prop::collection::vec(word, 0..8).prop_map(|words| words.concat())
}

fn ranks(choice: &str, size: u32) -> Result<Vec<u32>, ApiError> {
    let target = |rank| ExpectedTarget { rank, slice: Some(rank / 4), ..ExpectedTarget::default() };
    let chosen = choice.parse::<HostChoice>()?.apply((0..size).map(target).collect())?;
    Ok(chosen.iter().map(|target| target.rank).collect())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 3000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn whatever_is_typed_is_refused_or_reads_back(text in typed()) {
        reads_back::<JobRef>(&text);
        reads_back::<HostChoice>(&text);
        reads_back::<MinHosts>(&text);
        reads_back::<Address>(&text);
        let _ = (parse_duration(&text), text.parse::<Declared>(), Setting::parse_pair(&text), ranks(&text, 9));
    }

    #[test]
    fn a_window_is_valid_exactly_within_the_limits(nanos in prop_oneof![0..3_000_000_u64, any::<u64>()]) {
        let window = Duration::from_nanos(nanos);
        let spec = Spec { length: Length::Duration(window), ..Spec::new("train".parse().unwrap()) };
        let is_within = window.as_millis() >= 1 && window <= Duration::from_secs(3600);
        prop_assert_eq!(spec.validate(&Limits::default()).is_ok(), is_within);
        prop_assert_eq!(serde_json::from_str::<Spec>(&serde_json::to_string(&spec).unwrap()).unwrap(), spec);
    }
}

#[test]
fn hosts_are_chosen_by_rank_by_slice_or_evenly() {
    assert_eq!(ranks("first", 12), Ok(vec![0]));
    assert_eq!(ranks("First_Per_Slice", 12), Ok(vec![0, 4, 8]));
    assert_eq!(ranks("sample:4", 12), Ok(vec![0, 3, 6, 9]));
    assert_eq!(ranks("sample:9", 2), Ok(vec![0, 1]));
    assert_eq!(ranks("7, 1-3,2", 12), Ok(vec![1, 2, 3, 7]));
    assert!(ranks("3,12", 12).unwrap_err().message.contains("no rank 12"));
}

#[test]
fn settings_get_their_types() {
    let read = ["a=True", "a=-3", "a=\"3\"", "a=x=y"].map(|text| Setting::parse_pair(text).unwrap().1);
    assert_eq!(
        read,
        [Setting::Bool(true), Setting::Int(-3), Setting::Text("3".into()), Setting::Text("x=y".into())]
    );
}

#[test]
fn a_long_list_of_ranks_shrinks_to_what_it_means() {
    let list = ["9", "0-4", "3-6", "2"].repeat(20_000).join(",");
    assert_eq!(list.parse::<HostChoice>().unwrap().to_string(), "0-6,9");
    assert_eq!(ranks(&list, 32_768), Ok(vec![0, 1, 2, 3, 4, 5, 6, 9]));
}
