//! Requests that share connections, by HTTP/2. kube's own client gives each request one to itself.

use std::{sync::Arc, time::Duration};

use farnode_core::duration::LONGEST;
use futures::{TryFutureExt, future::BoxFuture};
use http::{Request, Response, Uri};
use http_body_util::{BodyStream, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Bytes;
use hyper_rustls::{
    DefaultServerNameResolver, FixedServerNameResolver, HttpsConnector, MaybeHttpsStream,
    ResolveServerName,
};
use hyper_util::{
    client::{
        legacy::{
            self,
            connect::{Connection, HttpConnector, proxy::Tunnel},
        },
        proxy::matcher::Matcher,
    },
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt, retry::RetryPolicy},
};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio_stream::StreamExt;
use tower::{BoxError, ServiceBuilder, ServiceExt, retry::RetryLayer, util::BoxCloneSyncService};

/// The most requests on one connection. It is the least that HTTP/2 recommends a server to allow,
/// and one more would wait until another has ended.
const STREAMS_PER_CONNECTION: usize = 100;

/// A connection is pinged after this much silence, and closed if no answer comes in time. These
/// are client-go's times.
const PING_AFTER: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(15);

/// Reaches the server, through the proxy if there is one.
type Dialer = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;

type Connector = HttpsConnector<Dialer>;

/// A client whose requests share connections, if the server speaks HTTP/2.
pub struct MultiplexedClient {
    url: Uri,
    connector: Connector,
    /// Whether the server speaks HTTP/2, once a connection has shown it.
    speaks_http2: tokio::sync::Mutex<Option<bool>>,
    http2: Client,
    http1: Client,
}

impl MultiplexedClient {
    /// It makes no connection yet.
    pub fn new(config: Config) -> Result<Self, BoxError> {
        let connector = connector(&config)?;
        let connections = Arc::new(SharedConnections {
            connector: connector.clone(),
            read_timeout: config.read_timeout.unwrap_or(LONGEST),
            slots: Mutex::default(),
        });
        let retry = RetryLayer::new(RetryPolicy::server_retry());
        let service = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .option_layer(config.default_retry.then_some(retry))
            .option_layer(config.auth_layer()?)
            .layer(config.extra_headers_layer()?)
            .service_fn(move |request| connections.clone().send(request));
        Ok(Self {
            url: config.cluster_url.clone(),
            connector,
            speaks_http2: tokio::sync::Mutex::default(),
            http2: Client::new(service, &config.default_namespace),
            http1: Client::try_from(config)?,
        })
    }

    pub async fn send(&self, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let answer = if self.negotiate().await? {
            self.http2.send(request).await
        } else {
            self.http1.send(request).await
        };
        if answer.is_err()
            && let Ok(mut known) = self.speaks_http2.try_lock()
        {
            // Another server may have taken the address.
            *known = None;
        }
        Ok(answer?)
    }

    /// Whether the server speaks HTTP/2. One connection finds that out for all requests, since
    /// hyper would have each of thousands make its own.
    async fn negotiate(&self) -> Result<bool, BoxError> {
        if self.url.scheme_str() != Some("https") {
            return Ok(false);
        }
        let mut known = self.speaks_http2.lock().await;
        if let Some(speaks_http2) = *known {
            return Ok(speaks_http2);
        }
        Ok(*known.insert(self.probe().await?))
    }

    /// It is boxed because the compiler cannot show within an `async fn` that this is `Send`.
    fn probe(&self) -> BoxFuture<'static, Result<bool, BoxError>> {
        let connecting = self.connector.clone().oneshot(self.url.clone());
        Box::pin(connecting.map_ok(|connection| connection.connected().is_negotiated_h2()))
    }
}

struct SharedConnections {
    connector: Connector,
    /// The longest silence within a response. Pings only show that its connection lives.
    read_timeout: Duration,
    slots: Mutex<Vec<Arc<ConnectionSlot>>>,
}

/// Has one connection at a time, which it makes when it is needed and closes when it is idle.
/// Each request holds a reference to its slot until the response has ended.
type ConnectionSlot = legacy::Client<Connector, Body>;

impl SharedConnections {
    async fn send(
        self: Arc<Self>,
        request: Request<Body>,
    ) -> Result<Response<UnsyncBoxBody<Bytes, BoxError>>, BoxError> {
        let slot = self.slot_with_room();
        let response = slot.request(request).await?;
        Ok(response.map(|body| {
            let frames = BodyStream::new(body).timeout(self.read_timeout);
            UnsyncBoxBody::new(StreamBody::new(frames.map(move |frame| {
                let _held_until_the_end = &slot;
                Ok(frame??)
            })))
        }))
    }

    fn slot_with_room(&self) -> Arc<ConnectionSlot> {
        let mut slots = self.slots.lock();
        let requests = |slot: &Arc<ConnectionSlot>| Arc::strong_count(slot) - 1;
        let with_room = slots
            .iter()
            .find(|slot| requests(slot) < STREAMS_PER_CONNECTION);
        if let Some(slot) = with_room {
            return slot.clone();
        }
        let slot = legacy::Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .http2_only(true)
            .http2_keep_alive_interval(PING_AFTER)
            .http2_keep_alive_timeout(PING_TIMEOUT)
            .http2_keep_alive_while_idle(true)
            .build(self.connector.clone());
        slots.push_mut(Arc::new(slot)).clone()
    }
}

/// kube's connector, but one that offers HTTP/2.
fn connector(config: &Config) -> Result<Connector, BoxError> {
    let mut tls = config.rustls_client_config()?;
    tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let server_name: Arc<dyn ResolveServerName + Send + Sync> = match &config.tls_server_name {
        Some(name) => Arc::new(FixedServerNameResolver::new(name.clone().try_into()?)),
        None => Arc::new(DefaultServerNameResolver::default()),
    };
    Ok(HttpsConnector::new(dialer(config)?, tls, true, server_name))
}

fn dialer(config: &Config) -> Result<Dialer, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(config.connect_timeout);
    let Some(proxy_url) = &config.proxy_url else {
        let direct = tcp.map_response(MaybeHttpsStream::Http);
        return Ok(Dialer::new(direct.map_err(BoxError::from)));
    };

    let to_proxy = config.rustls_https_connector_with_connector(tcp)?;
    let mut tunnel = Tunnel::new(proxy_url.clone(), to_proxy);
    // The matcher is how hyper-util turns a URL's user and password into a header.
    let matcher = Matcher::builder().all(proxy_url.to_string()).build();
    if let Some(proxy) = matcher.intercept(&config.cluster_url)
        && let Some(credentials) = proxy.basic_auth()
    {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    Ok(Dialer::new(tunnel.map_err(BoxError::from)))
}
