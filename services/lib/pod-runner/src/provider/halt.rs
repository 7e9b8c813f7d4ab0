//! Ends the processes of all pods, as a shutdown of the machine would.

use std::{io, time::Duration};

use farnode_proto::provider::ContainerStatus;
use tokio::{io::AsyncWriteExt, time::timeout};

use crate::{files, state::StateDir, supervisor::SupervisorOrder};

const HALT_TIMEOUT: Duration = Duration::from_secs(15);

/// Kills what is left of a run whose supervisor is gone.
pub type KillLeftovers = fn(&ContainerStatus);

/// Ends every process of a state directory's pods. The next provider to open it restarts what may
/// restart. Fails if a supervisor has not exited after 15 s.
pub async fn halt(state: &StateDir, kill_leftovers: KillLeftovers) -> io::Result<()> {
    let mut halting = Vec::new();
    for dir in state.pods()? {
        if let Some(mut socket) = files::connect(&dir.supervisor_socket())? {
            let _ = socket.write_u8(SupervisorOrder::Halt as u8).await;
            halting.push(socket);
        } else if let Some(status) = dir.read_status()? {
            status.containers.iter().for_each(kill_leftovers);
        }
    }

    // A supervisor's socket closes when it exits.
    let exits = async {
        for mut socket in halting {
            let _ = tokio::io::copy(&mut socket, &mut tokio::io::sink()).await;
        }
    };
    timeout(HALT_TIMEOUT, exits)
        .await
        .map_err(|_| io::Error::other("some of its pods did not stop"))
}
