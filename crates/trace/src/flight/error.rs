//! Why a dump cannot be read.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the dump cannot be read: {0}")]
    Io(#[from] std::io::Error),
    #[error(
        "the pickle names a class or a function, which no Flight Recorder dump does; nothing in it was run"
    )]
    NamesCode,
    #[error("the dump is corrupt or cut short: {0}; copy it again")]
    Corrupt(String),
    #[error("the dump has over {0}, which is more than sliceprof reads; lower TORCH_FR_BUFFER_SIZE")]
    TooLarge(&'static str),
}
