//! An agent's targets on a slice of plain TPU VMs.

use sliceprof_core::link::Declared;
use sliceprof_core::{Address, ApiError};

use sliceprof_gcp::{Metadata, Topology};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "TPU VMs")]
pub struct TpuVmFlags {
    /// Take this host's rank and the job's size from the VM's metadata, in place of --target
    #[arg(long, conflicts_with_all = ["target", "kubernetes"])]
    tpu_vm: bool,
    /// With --tpu-vm: the job's name [default: the TPU's]
    #[arg(long, requires = "tpu_vm", value_name = "NAME")]
    job: Option<String>,
    /// With --tpu-vm: the profiler port of each process on a host
    #[arg(long, requires = "tpu_vm", value_delimiter = ',', default_value = "9012", value_name = "PORT,…")]
    ports: Vec<u16>,
}

impl TpuVmFlags {
    /// Waits for a metadata server that is not up yet, as at boot.
    pub async fn targets(&self) -> Result<Vec<Declared>, ApiError> {
        if !self.tpu_vm {
            return Ok(Vec::new());
        }
        super::addresses::check_ports(&self.ports)?;
        let (Topology { worker, workers, slice, slices }, job) =
            Metadata::new()?.wait_for_topology(self.job.as_deref()).await?;
        tracing::info!(job, worker, workers, slice, slices, "found this host in the VM's metadata");
        // Saturating, so that an absurd size is refused as too large.
        let per_host = self.ports.len() as u32;
        let size = slices.saturating_mul(workers).saturating_mul(per_host);
        let first = slice.saturating_mul(workers).saturating_add(worker).saturating_mul(per_host);
        let declare = |(index, port): (u32, &u16)| {
            Declared {
                job: job.parse()?,
                has_ended: false,
                rank: first.saturating_add(index),
                size,
                slice: (slices > 1).then_some(slice),
                address: Address { host: "127.0.0.1".into(), port: *port },
                name: None,
            }
            .checked()
        };
        (0..).zip(&self.ports).map(declare).collect()
    }
}
