//! A forwarded connection that its pod does not read, beside one that it does.

use std::{process::Stdio, time::Duration};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    time::timeout,
};

use crate::fixtures::*;

const MIB: usize = 1 << 20;

/// kubectl speaks SPDY, either as it is or inside a WebSocket.
pub async fn one_connection_of_kubectl_holds_up_no_other(rig: &Rig, pod: &str) {
    for websockets in [true, false] {
        let checking = timeout(Duration::from_secs(120), check(rig, pod, websockets));
        assert!(
            checking.await.is_ok(),
            "{pod} stalled; WebSockets: {websockets}"
        );
    }
}

async fn check(rig: &Rig, pod: &str, websockets: bool) {
    let line = format!("port-forward --address 127.0.0.1 {pod} :80 :81 :82");
    let mut kubectl = rig
        .kubectl_command(&line)
        .env("KUBECTL_PORT_FORWARD_WEBSOCKETS", websockets.to_string())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(kubectl.stdout.take().unwrap()).lines();
    let mut addresses = Vec::new();
    for _ in 0..3 {
        // Such as "Forwarding from 127.0.0.1:40000 -> 80".
        let line = lines.next_line().await.unwrap().unwrap();
        addresses.push(words(&line).remove(2));
    }
    let mut echo = TcpStream::connect(&addresses[0]).await.unwrap();
    let mut gated = TcpStream::connect(&addresses[1]).await.unwrap();
    let mut deaf = TcpStream::connect(&addresses[2]).await.unwrap();

    gated.write_all(&vec![0; 4 * MIB]).await.unwrap();
    echoes(&mut echo).await;

    // Beyond its buffer a connection is cut, and only that one.
    let piece = vec![0; MIB];
    let mut sent = 0;
    while deaf.write_all(&piece).await.is_ok() {
        sent += piece.len();
        assert!(sent < 256 * MIB, "nothing limits what waits for the pod");
    }
    echoes(&mut echo).await;

    let open_gate = format!("exec {pod} -- sh -c 'echo > /tmp/gate'");
    rig.kubectl(&open_gate).await.ok();
    let mut count = String::new();
    gated.read_to_string(&mut count).await.unwrap();
    assert_eq!(count, format!("{}\n", 4 * MIB));
    kubectl.kill().await.unwrap();
}

async fn echoes(connection: &mut TcpStream) {
    connection.write_all(b"ping").await.unwrap();
    let mut answer = [0; 4];
    connection.read_exact(&mut answer).await.unwrap();
    assert_eq!(&answer, b"ping");
}
