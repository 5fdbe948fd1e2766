//! The logdirs used lately. A bucket's client is worth keeping for its connections and credentials.

use moka::sync::Cache;
use sliceprof_core::ApiError;

use crate::location::Location;
use crate::logdir::Logdir;

const MAX_OPEN: u64 = 16;

#[derive(Clone, Debug)]
pub struct Logdirs {
    open: Cache<String, Logdir>,
    substitute: Option<Logdir>,
}

impl Default for Logdirs {
    fn default() -> Self {
        std::sync::LazyLock::force(&crate::bucket::STARTED);
        Self { open: Cache::new(MAX_OPEN), substitute: None }
    }
}

impl Logdirs {
    /// For tests: opens `logdir` in place of any other.
    pub fn always(logdir: Logdir) -> Self {
        Self { substitute: Some(logdir), ..Self::default() }
    }

    /// `logdir` is in its canonical form, as it was when it was allowed.
    pub fn open(&self, logdir: &str) -> Result<Logdir, ApiError> {
        if let Some(substitute) = &self.substitute {
            return Ok(substitute.clone());
        }
        let location = Location::parse(logdir).map_err(|cause| ApiError::unavailable(cause.message))?;
        if location.to_string() != logdir {
            let message = format!("logdir {logdir} has become a link to somewhere else since it was checked");
            return Err(ApiError::unavailable(message));
        }
        self.open
            .try_get_with_by_ref(logdir, || Logdir::open(location))
            .map_err(|cause| (*cause).clone().into())
    }
}
