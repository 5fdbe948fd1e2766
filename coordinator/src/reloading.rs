//! Settings that follow their files, so that certificates and tokens rotate without a restart.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use sliceprof_core::ApiError;

/// A value made from files, and made again when one of them changes. A bad change leaves the last good value.
pub struct Reloading<T> {
    files: Vec<PathBuf>,
    load: Box<dyn Fn() -> Result<T, ApiError> + Send + Sync>,
    /// The stamps are from before the load, so that a change during it is seen next time.
    current: Mutex<(Stamps, Arc<T>)>,
}

type Stamps = Vec<Option<(SystemTime, u64)>>;

fn stamps(files: &[PathBuf]) -> Stamps {
    files
        .iter()
        .map(|path| path.metadata().and_then(|file| Ok((file.modified()?, file.len()))).ok())
        .collect()
}

impl<T> Reloading<T> {
    pub fn new(
        files: Vec<PathBuf>,
        load: impl Fn() -> Result<T, ApiError> + Send + Sync + 'static,
    ) -> Result<Self, ApiError> {
        let current = Mutex::new((stamps(&files), Arc::new(load()?)));
        Ok(Self { files, load: Box::new(load), current })
    }

    pub fn get(&self) -> Arc<T> {
        let (known, value) = &mut *self.current.lock();
        if std::mem::replace(known, stamps(&self.files)) != *known {
            match (self.load)() {
                Ok(reloaded) => *value = Arc::new(reloaded),
                Err(error) => tracing::error!("{error}; keeping the earlier settings"),
            }
        }
        value.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_changes_during_the_first_load_is_loaded_again() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let path = file.path().to_owned();
        let read_and_rotate = move || {
            let text = std::fs::read_to_string(&path).unwrap();
            std::fs::write(&path, "rotated").unwrap();
            Ok(text)
        };
        assert_eq!(*Reloading::new(vec![file.path().into()], read_and_rotate).unwrap().get(), "rotated");
    }
}
