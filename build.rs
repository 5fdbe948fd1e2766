fn main() {
    // include_dir! does not tell Cargo when a file is added to the hook.
    println!("cargo::rerun-if-changed=python/sliceprof/hook");
}
