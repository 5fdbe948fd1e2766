//! No pickle and no JSON makes the reader of Flight Recorder dumps panic, overflow its stack or run out of memory.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = sliceprof_trace::flight::Dump::read(bytes);
});
