//! Settings that follow their files, so that certificates and tokens rotate without a restart.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use sliceprof_core::ApiError;

/// A value made from files, and made again when one of them changes. A bad change leaves the last good value.
pub struct Reloading<T> {
    load: Box<dyn Fn() -> Loaded<T> + Send + Sync>,
    current: Mutex<(Arc<T>, Vec<Stamp>)>,
}

/// The value, and the files that it was made from.
pub type Loaded<T> = Result<(T, Vec<PathBuf>), ApiError>;
type Stamp = (PathBuf, Option<(SystemTime, u64)>);

fn stamp(path: PathBuf) -> Stamp {
    let changed = std::fs::metadata(&path).and_then(|file| Ok((file.modified()?, file.len()))).ok();
    (path, changed)
}

impl<T> Reloading<T> {
    pub fn new(load: impl Fn() -> Loaded<T> + Send + Sync + 'static) -> Result<Self, ApiError> {
        let (value, files) = load()?;
        Ok(Self {
            load: Box::new(load),
            current: Mutex::new((Arc::new(value), files.into_iter().map(stamp).collect())),
        })
    }

    pub fn get(&self) -> Arc<T> {
        let (value, stamps) = &mut *self.current.lock();
        let fresh: Vec<_> = stamps.iter().map(|(path, _)| stamp(path.clone())).collect();
        if fresh != *stamps {
            // Stamps from before the load, so that a change during it is seen next time.
            *stamps = fresh;
            match (self.load)() {
                Ok((reloaded, files)) => {
                    let known = |path: PathBuf| {
                        stamps
                            .iter()
                            .find(|(known, _)| *known == path)
                            .cloned()
                            .unwrap_or_else(|| stamp(path))
                    };
                    (*value, *stamps) = (Arc::new(reloaded), files.into_iter().map(known).collect());
                }
                Err(refusal) => tracing::error!("{refusal}; keeping the earlier settings"),
            }
        }
        value.clone()
    }
}
