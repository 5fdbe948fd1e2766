use std::sync::Arc;
pub struct Schedules;
impl Schedules {
    pub async fn open(_: Arc<crate::engine::Engine>) -> Result<Arc<Self>, sliceprof_core::Refusal> {
        Ok(Arc::new(Self))
    }
    pub async fn run_forever(&self) {
        std::future::pending().await
    }
}
