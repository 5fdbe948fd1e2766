//! No bytes make the readers of JSON traces panic, and a summary of them fits the link.

#![no_main]

use sliceprof_trace::json::{Args, open};
use sliceprof_trace::{Summary, summary};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for args in [Args::Needed, Args::All] {
        if let Ok((mut trace, contents)) = open(bytes, args) {
            let (summary, _) = summary::build(&mut trace, &contents, None).unwrap();
            assert!(Summary::from_bytes(&summary.to_bytes()).is_some());
        }
    }
});
