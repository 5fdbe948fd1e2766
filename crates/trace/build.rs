//! Generates the messages that `xspace::build` writes.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=../../proto/tensorflow/xplane.proto");
    let files = protox::compile(["tensorflow/xplane.proto"], ["../../proto"])?;
    Ok(tonic_prost_build::configure().btree_map(".").compile_fds(files)?)
}
