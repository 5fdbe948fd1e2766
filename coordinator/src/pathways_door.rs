//! `POST /profiling`, as a Pathways job serves it.

use tonic::service::Routes;

use crate::service::Service;

#[derive(Clone, Debug)]
pub struct Settings {}

pub(crate) fn add_routes(routes: Routes, _service: Service, _settings: Settings) -> Routes {
    routes
}
