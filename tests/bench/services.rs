//! The container provider's Services: what a stream loses by one, and how soon a change shows.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{TcpListener, TcpStream, UdpSocket},
    time::{Duration, Instant},
};

use farnode_dev::control_plane;
use hickory_proto::{
    op::{Message, Query},
    rr::RecordType,
};
use k8s_openapi::api::{
    core::v1::{Pod, Service},
    discovery::v1::EndpointSlice,
};
use kube::{Api, Client};
use serde_json::json;

use crate::{
    containers,
    pod_network::PodNetwork,
    scenarios::{SETTLE, Samples},
    stage::Stage,
};

pub const DIRECT: &str = "a stream straight to a pod (GiB/s)";
pub const PROXIED: &str = "a stream through a ClusterIP (GiB/s)";
pub const SLOWDOWN: &str = "the first of these over the second";
pub const CHANGE: &str = "a new Service until it is reached by name, the slowest of 50 (ms)";
pub const REMOVAL: &str = "a deleted endpoint until it is refused, the slowest of 50 (ms)";

const PORT: u16 = 5201;
const IDLE_PORT: u16 = 5202;
const STREAMS: usize = 5;
const STREAM_TIME: Duration = Duration::from_secs(2);
/// As iperf3 writes.
const WRITE_BYTES: usize = 128 << 10;
const CHANGES: usize = 50;
const PATIENCE: Duration = Duration::from_secs(60);

pub async fn run() -> Samples {
    let mut stage = Stage::new().await;
    let _services = containers::start(&mut stage).await;
    let view = stage.pods();
    containers::create_pods(&stage, 0..2).await;
    view.until(|tally| tally.ready == 2).await;

    let api = control_plane::client(&stage.plane.kubeconfig)
        .await
        .unwrap();
    let pods = Api::<Pod>::default_namespaced(api.clone())
        .list(&Default::default())
        .await
        .unwrap()
        .items;
    let network = |pod: &Pod| PodNetwork::of(pod.metadata.uid.as_ref().unwrap());
    let client = network(&pods[0]);
    let listener = network(&pods[1]).run(|| TcpListener::bind(("0.0.0.0", PORT)).unwrap());
    let pod_ip = pods[1].status.clone().unwrap().pod_ip.unwrap();
    let name_server = pods[0].status.clone().unwrap().host_ip.unwrap();

    // Connections to this one are never accepted, and so cannot be taken for a stream's.
    let _idle = network(&pods[1]).run(|| TcpListener::bind(("0.0.0.0", IDLE_PORT)).unwrap());
    let mut slowest = Duration::ZERO;
    let mut slowest_removal = Duration::ZERO;
    for number in 0..CHANGES {
        let name = format!("s{number}");
        let began = Instant::now();
        create_service(&api, &name).await;
        create_slice(&api, &name, &pod_ip, IDLE_PORT).await;
        let ip = client.run(|| look_up(&name_server, &name));
        dial_until(&client, &ip, Result::is_ok);
        slowest = slowest.max(began.elapsed());

        let began = Instant::now();
        let slices = Api::<EndpointSlice>::default_namespaced(api.clone());
        slices.delete(&name, &Default::default()).await.unwrap();
        dial_until(
            &client,
            &ip,
            |dialled| matches!(dialled, Err(error) if error.kind() == ErrorKind::ConnectionRefused),
        );
        slowest_removal = slowest_removal.max(began.elapsed());
    }
    let cluster_ip = create_service(&api, "stream").await;
    create_slice(&api, "stream", &pod_ip, PORT).await;
    tokio::time::sleep(SETTLE).await;

    // The two take turns, so that a change in the machine's load meets both.
    let mut direct = 0.0;
    let mut proxied = 0.0;
    for _ in 0..STREAMS {
        direct += throughput(&client, &listener, &pod_ip) / STREAMS as f64;
        proxied += throughput(&client, &listener, &cluster_ip) / STREAMS as f64;
    }
    vec![
        (DIRECT, direct),
        (PROXIED, proxied),
        (SLOWDOWN, direct / proxied),
        (CHANGE, slowest.as_secs_f64() * 1000.0),
        (REMOVAL, slowest_removal.as_secs_f64() * 1000.0),
    ]
}

/// Asks until the Service has an address.
fn look_up(name_server: &str, service: &str) -> String {
    let name = format!("{service}.default.svc.cluster.local.");
    let mut query = Message::query();
    query.add_query(Query::query(name.parse().unwrap(), RecordType::A));
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.connect((name_server, 53)).unwrap();

    let began = Instant::now();
    loop {
        socket.send(&query.to_vec().unwrap()).unwrap();
        let mut reply = [0; 512];
        let length = socket.recv(&mut reply).unwrap();
        let reply = Message::from_vec(&reply[..length]).unwrap();
        if let Some(record) = reply.answers.first() {
            return record.data.to_string();
        }
        assert!(began.elapsed() < PATIENCE, "{name} never has an address");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Each attempt is short. A packet that comes before its address is known is lost, and TCP would
/// send it again only after a second.
fn dial_until(client: &PodNetwork, ip: &str, is_wanted: fn(&io::Result<TcpStream>) -> bool) {
    let address = format!("{ip}:{PORT}").parse().unwrap();
    let began = Instant::now();
    while !is_wanted(&client.run(|| TcpStream::connect_timeout(&address, Duration::from_millis(5))))
    {
        assert!(began.elapsed() < PATIENCE, "{ip} never changes");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Returns its cluster IP.
async fn create_service(api: &Client, name: &str) -> String {
    let service = json!({"metadata": {"name": name}, "spec": {"ports": [{"port": PORT}]}});
    let services = Api::<Service>::default_namespaced(api.clone());
    let created = services
        .create(
            &Default::default(),
            &serde_json::from_value(service).unwrap(),
        )
        .await;
    created.unwrap().spec.unwrap().cluster_ip.unwrap()
}

async fn create_slice(api: &Client, service: &str, address: &str, port: u16) {
    let slice = json!({
        "metadata": {"name": service, "labels": {"kubernetes.io/service-name": service}},
        "addressType": "IPv4",
        "ports": [{"port": port}],
        "endpoints": [{"addresses": [address]}],
    });
    let slices = Api::<EndpointSlice>::default_namespaced(api.clone());
    slices
        .create(&Default::default(), &serde_json::from_value(slice).unwrap())
        .await
        .unwrap();
}

/// In GiB a second, as the receiver counts it.
fn throughput(client: &PodNetwork, listener: &TcpListener, host: &str) -> f64 {
    let mut sender = client.run(|| TcpStream::connect((host, PORT)).unwrap());
    let (mut receiver, _) = listener.accept().unwrap();
    let began = Instant::now();
    std::thread::spawn(move || {
        let bytes = vec![7; WRITE_BYTES];
        while began.elapsed() < STREAM_TIME {
            sender.write_all(&bytes).unwrap();
        }
    });

    let mut buffer = vec![0; WRITE_BYTES];
    let mut received = 0;
    while let count @ 1.. = receiver.read(&mut buffer).unwrap() {
        received += count;
    }
    received as f64 / f64::from(1 << 30) / began.elapsed().as_secs_f64()
}
