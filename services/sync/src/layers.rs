//! Holds the source to the layers that `lib.rs` describes. The compiler cannot, within one crate.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// From the bottom up.
const LAYERS: [&str; 6] = ["core", "index", "calls", "objects", "pods", "session"];

/// What would give the core I/O, shared state, a clock or chance.
const IMPURE: [&str; 18] = [
    "async ",
    "tokio",
    "tonic::",
    "kube::",
    "farnode_clients",
    "farnode_server",
    "farnode_telemetry",
    "tracing",
    "fs::",
    "std::env",
    "Mutex",
    "Cell",
    "Atomic",
    "LazyLock",
    "::now(",
    ".elapsed(",
    "jittered",
    "fastrand",
];

/// Each file of a layer, with its source up to its tests.
fn sources(layer: &str) -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("src")
        .join(layer);
    let mut pending = vec![root.with_extension("rs"), root];
    let mut found = Vec::new();
    while let Some(path) = pending.pop() {
        if path.file_stem().unwrap() == "tests" {
            continue;
        }
        if path.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if let Ok(text) = fs::read_to_string(&path) {
            let code = text.split("#[cfg(test)]\nmod tests").next().unwrap();
            found.push((path, code.to_owned()));
        }
    }
    assert!(!found.is_empty(), "the layer {layer} has no files");
    found
}

/// The top-level modules that the code names through `crate::`, as rustfmt lays that out.
fn imported_modules(code: &str) -> Vec<&str> {
    let mut modules = Vec::new();
    for path in code.split("crate::").skip(1) {
        let mut depth = 0;
        let mut starts_path = true;
        for token in path.split_inclusive(['{', '}', ',', ':', ';']) {
            let word = token.trim_matches(|c: char| !c.is_alphanumeric() && c != '_');
            if starts_path && !word.is_empty() {
                modules.push(word);
            }
            depth += i32::from(token.ends_with('{')) - i32::from(token.ends_with('}'));
            starts_path = depth == 1 && token.ends_with(['{', ',']);
            if depth == 0 {
                break;
            }
        }
    }
    modules
}

#[test]
fn imports_are_read_from_nested_lists() {
    let code = "use crate::{a::{x, y}, b, c::z};\nuse crate::d::{e, f};";
    assert_eq!(imported_modules(code), ["a", "b", "c", "d"]);
}

#[test]
fn a_layer_uses_only_those_below_it() {
    for (height, layer) in LAYERS.iter().enumerate() {
        for (path, code) in sources(layer) {
            for module in imported_modules(&code) {
                let is_allowed = LAYERS[..=height].contains(&module);
                assert!(is_allowed, "{} uses {module}", path.display());
            }
        }
    }
}

#[test]
fn the_core_is_pure() {
    for (path, code) in sources("core") {
        for word in IMPURE {
            assert!(!code.contains(word), "{} has `{word}`", path.display());
        }
    }
}
