//! A stretch of time on one line of a trace.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SpanKind {
    Compute,
    Collective,
    /// A program is running on the CPU, in whichever op or between two.
    Program,
    /// An op in which the device waits for its own host.
    Callback,
    /// A host thread waits for the other hosts.
    Barrier,
    Host,
    /// What the hook saw Python do. It names time that other spans already account for.
    Sample,
}

#[derive(Debug, Clone, Copy)]
pub struct Span {
    /// An index into [`SpanReader::activities`].
    pub activity: usize,
    pub kind: SpanKind,
    pub start_ns: i64,
    pub end_ns: i64,
}
