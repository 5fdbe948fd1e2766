//! Generates the Rust code with protox, so that no protoc is needed.

use std::error::Error;
use std::path::PathBuf;

use prost::Message;

const PUBLIC: &str = "sliceprof/v1/coordinator.proto";
const INTERNAL: [&str; 3] =
    ["sliceprof/link/v1/link.proto", "sliceprof/link/v1/job.proto", "tensorflow/profiler_service.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=sliceprof\ncargo:rerun-if-changed=tensorflow");
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("public.bin"), protox::compile([PUBLIC], ["."])?.encode_to_vec())?;

    let all = protox::compile(INTERNAL.iter().chain([&PUBLIC]), ["."])?;
    let generator = tonic_prost_build::configure().codec_path("crate::codec::SmallBuffers");
    generator.bytes(".").btree_map(".").compile_fds(all)?;
    Ok(())
}
