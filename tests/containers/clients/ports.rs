//! The ports that nodes publish for the kubelet API.

use std::{
    net::TcpListener,
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering},
    },
};

use crate::fixtures::*;

/// The first of so many free loopback ports in a row, which no other test of this run gets. They
/// are below those that the kernel and Kubernetes hand out.
pub fn free_range(length: u16) -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(20_000..29_000).into());
    loop {
        let first = NEXT.fetch_add(length, Ordering::Relaxed);
        if (first..first + length).all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok()) {
            return first;
        }
    }
}

/// It is 0 for a Node that has none, or does not exist.
pub fn kubelet_port(node: &Value) -> u16 {
    let port = &node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"];
    port.as_u64().unwrap_or_default() as u16
}
