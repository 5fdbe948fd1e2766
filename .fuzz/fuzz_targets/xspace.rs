//! Neither reader panics on any bytes, and what the scanner accepts it still accepts after the edit.

#![no_main]

use std::io::{BufReader, Cursor, Read};

use sliceprof_core::artifact::Format;
use sliceprof_trace::xspace::{Constants, scan};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = sliceprof_trace::summarize(Format::XSpace, Cursor::new(bytes), None);
    if let Ok((info, offsets)) = scan(BufReader::with_capacity(61, bytes), bytes.len() as u64) {
        let mut edited = Vec::new();
        offsets.edit(bytes, 1 << 30, "host", Constants::Blank).read_to_end(&mut edited).unwrap();
        assert_eq!(scan(&edited[..], edited.len() as u64).unwrap().0.events, info.events);
    }
});
