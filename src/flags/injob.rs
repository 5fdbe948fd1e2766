//! The agent's endpoint for the job itself.

use std::net::SocketAddr;

use sliceprof_core::ApiError;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Python package")]
pub struct InJobFlags {
    /// Serve the job's Python client here, as in 127.0.0.1:7451; the job finds it through SLICEPROF_AGENT. Only
    /// this agent's own targets are answered [default: off]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
}

impl InJobFlags {
    pub fn listen(&self) -> Result<Option<SocketAddr>, ApiError> {
        if self.listen.is_some_and(|address| address.port() == 0) {
            return Err(ApiError::invalid("no job could find --listen on port 0; give a port, such as 7451"));
        }
        Ok(self.listen)
    }
}
