//! Takes in what the provider wants: from the pod's files, when a socket, a channel or a timer says
//! to look.

use std::{cell::Cell, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{
    io::AsyncReadExt,
    net::{UnixListener, UnixStream},
    sync::mpsc,
};

use super::context::Context;

/// How often the supervisor checks that its pod is still on record. It then also reads its orders,
/// if nothing tells it of new ones, or if the last reading failed.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// The bytes that a supervisor takes on its socket. Supervisors outlive upgrades, so their values
/// are fixed.
#[repr(u8)]
pub enum SupervisorOrder {
    /// Read the pod's files again.
    Reread = b'r',
    /// End the processes but not the pod.
    Halt = b'h',
}

/// What a supervisor is told by the process that it runs in.
pub enum RelayedOrder {
    /// The pod's files have changed.
    Reread,
    /// The machine is about to be taken away. Stop the containers, with this grace period.
    Stop(Duration),
}

/// Takes in relayed orders for as long as it is polled. Never returns.
pub async fn follow_relayed<T>(context: &Context, mut relayed: mpsc::Receiver<RelayedOrder>) -> T {
    let orders = OrderReader {
        context,
        listener: None,
        is_told: true,
        last_failed: Cell::new(false),
    };
    let obey = async {
        while let Some(order) = relayed.recv().await {
            match order {
                RelayedOrder::Reread => orders.reread().await,
                RelayedOrder::Stop(grace) => context.kill_in(grace),
            }
        }
        std::future::pending().await
    };
    tokio::select! {
        never = orders.check_periodically() => never,
        never = obey => never,
    }
}

/// Takes in orders for as long as it is polled. Never returns.
pub async fn follow<T>(context: &Context, listener: Option<UnixListener>) -> T {
    let orders = OrderReader {
        context,
        is_told: listener.is_some(),
        listener,
        last_failed: Cell::new(false),
    };
    tokio::select! {
        never = orders.check_periodically() => never,
        never = orders.serve_providers() => never,
    }
}

struct OrderReader<'a> {
    context: &'a Context,
    listener: Option<UnixListener>,
    /// Something says when there are new orders.
    is_told: bool,
    /// The last reading of the pod's files, or the writing of its volumes, failed.
    last_failed: Cell<bool>,
}

impl OrderReader<'_> {
    /// Reads the pod's files. Of several failures in a row, only the first becomes an Event.
    async fn reread(&self) {
        let result = self.context.reread();
        let failed_before = self.last_failed.replace(result.is_err());
        if let Err(error) = result
            && !failed_before
        {
            self.context.warn("FailedMount", &error.to_string()).await;
        }
    }

    async fn check_periodically<T>(&self) -> T {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            if !self.context.dir.exists() {
                // No provider could ever find these processes again, and the cluster would start
                // others.
                self.context.kill_in(Duration::ZERO);
            } else if self.last_failed.get() || !self.is_told {
                self.reread().await;
            }
        }
    }

    async fn serve_providers<T>(&self) -> T {
        let Some(listener) = &self.listener else {
            return std::future::pending().await;
        };
        let mut providers = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = listener.accept() => {
                    if let Ok((socket, _)) = accepted {
                        providers.push(self.serve_provider(socket));
                    }
                }
                Some(()) = providers.next() => {}
            }
        }
    }

    /// Obeys one provider, and tells it of each new status, until it hangs up.
    async fn serve_provider(&self, mut socket: UnixStream) {
        let mut saved = self.context.saved.subscribe();
        saved.mark_changed();
        loop {
            tokio::select! {
                _ = saved.changed() => {
                    // The write may fail: a full socket already holds a notification.
                    let _ = socket.writable().await.and_then(|()| socket.try_write(b"!"));
                }
                order = socket.read_u8() => match order {
                    Err(_) => return,
                    Ok(order) if order == SupervisorOrder::Halt as u8 => self.context.halt(),
                    Ok(_) => self.reread().await,
                },
            }
        }
    }
}
