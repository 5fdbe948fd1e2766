//! What a job asks of the coordinator, through its agent.

use std::sync::Arc;

use tonic::service::Routes;

use crate::kubernetes::Cluster;
use crate::service::Service;

pub(crate) fn add_routes(routes: Routes, _service: Service, _cluster: Option<Arc<Cluster>>) -> Routes {
    routes
}
