//! The node's name server, beside the real CoreDNS.

use farnode_dev::programs;

use crate::fixtures::{
    dns::{ask_tcp, ask_udp, start_coredns, summary},
    *,
};

const NODE: &str = "10.213.0.1:53";

/// A StatefulSet of two behind a headless Service and an ordinary one, and Services of other kinds.
/// Returns the ordinary one's address, and the pods.
async fn create_services(node: &Node) -> (String, Vec<Value>) {
    let mut template = Pod::idle("")
        .app("db")
        .restart("Always")
        .manifest(&node.name);
    template["metadata"]["name"].take();
    node.workload(
        "statefulsets",
        "db",
        template,
        json!({"replicas": 2, "serviceName": "db"}),
    )
    .await;

    let ports = json!([
        {"name": "sql", "port": 5432, "targetPort": 15432},
        {"name": "gossip", "port": 7000, "protocol": "UDP"},
    ]);
    node.service("db", json!({"clusterIP": "None", "ports": ports}))
        .await;
    node.service("empty", json!({"clusterIP": "None", "ports": ports}))
        .await;
    let web = node
        .service("web", json!({"selector": {"app": "db"}, "ports": ports}))
        .await;
    for (name, target) in [
        ("inner", "web.zone.svc.cluster.local"),
        ("outer", "far.test"),
    ] {
        node.service(
            name,
            json!({"type": "ExternalName", "externalName": target}),
        )
        .await;
    }
    node.service("many", json!({"selector": null, "clusterIP": "None"}))
        .await;
    let addresses = Vec::from_iter((1..=200).map(|last| format!("198.18.7.{last}")));
    node.endpoints("many", 80, &addresses).await;

    let are_ready = |pods: &[Value]| pods.len() == 2 && pods.iter().all(is_ready);
    let pods = node
        .wait_all("pods", "labelSelector=app=db", are_ready)
        .await;
    (text(&web["clusterIP"]).to_owned(), pods)
}

fn reverse(ip: &str) -> String {
    format!("{}.in-addr.arpa", Vec::from_iter(ip.rsplit('.')).join("."))
}

#[tokio::test]
async fn the_nodes_answers_are_those_of_coredns() {
    needs_root!();
    let node = Node::new("zone").await;
    let hosts = "hosts /dev/null {\n192.0.2.7 far.test\n}";
    let upstream = start_coredns(&node, "upstream", hosts).await;
    let kubernetes = format!(
        "kubernetes cluster.local 10.in-addr.arpa {{\nkubeconfig {} farnode-dev\npods insecure\n}}\nforward . {upstream}",
        node.kubeconfig.display()
    );
    node.serve_granted(node.provider(&format!("--upstream-dns {upstream}")))
        .await;
    let (web, pods) = create_services(&node).await;
    let reference = start_coredns(&node, "reference", &kubernetes).await;
    let pod = PodNetwork::of(uid_of(&pods[0]));
    let ips = Vec::from_iter(pods.iter().map(|pod| text(&pod["status"]["podIP"])));

    let svc = "zone.svc.cluster.local";
    // Each has words that the answer must have, so that two failures cannot agree.
    let cases = [
        ("TXT dns-version.cluster.local".to_owned(), "1.1.0"),
        (format!("A WEB.{svc}"), &web),
        (format!("AAAA web.{svc}"), "NoError"),
        (format!("SRV _sql._tcp.web.{svc}"), ":5432"),
        (format!("SRV _gossip._udp.web.{svc}"), ":7000"),
        (format!("SRV _gossip._tcp.web.{svc}"), "NXDomain"),
        (format!("SRV web.{svc}"), ":7000"),
        (format!("PTR {}", reverse(&web)), "web.zone"),
        (format!("A db.{svc}"), ips[1]),
        (format!("A db-1.db.{svc}"), ips[1]),
        (format!("A db-2.db.{svc}"), "NXDomain"),
        (format!("A {}.web.{svc}", ips[0].replace('.', "-")), ips[0]),
        (
            format!("SRV _sql._tcp.db.{svc}"),
            "db-1.db.zone.svc.cluster.local.:15432",
        ),
        (
            format!("SRV db.{svc}"),
            "db-0.db.zone.svc.cluster.local.:7000",
        ),
        (format!("A empty.{svc}"), "NXDomain"),
        (format!("A absent.{svc}"), "NXDomain"),
        (format!("A {svc}"), "NoError"),
        (format!("A inner.{svc}"), &web),
        (format!("A outer.{svc}"), "192.0.2.7 far.test."),
        (format!("CNAME outer.{svc}"), "far.test."),
        (format!("A many.{svc}"), "198.18.7.200"),
        ("A 10-1-2-3.zone.pod.cluster.local".to_owned(), "10.1.2.3"),
        ("A far.test".to_owned(), "192.0.2.7"),
    ];
    for (question, expected) in &cases {
        eventually(async || {
            let ours = summary(pod.run(|| ask_tcp(NODE, question)));
            let theirs = summary(ask_tcp(&reference, question));
            if ours == theirs && ours.contains(expected) {
                return Ok(());
            }
            Err(format!(
                "{question}: ours is {ours:?}, and CoreDNS's {theirs:?}"
            ))
        })
        .await;
    }

    // CoreDNS of this version also names a pod after each ordinary Service that it is behind.
    let named = summary(pod.run(|| ask_udp(NODE, &format!("PTR {}", reverse(ips[1])))));
    assert_eq!(named, format!("NoError db-1.db.{svc}."));
    let long = pod.run(|| ask_udp(NODE, &format!("A many.{svc}"))).unwrap();
    assert!(long.metadata.truncation && long.answers.len() > 20);

    // A real resolver finds these through the pod's search domains.
    let resolved = node
        .exec(
            "db-0",
            "for name in db-1.db outer far.test; do ping -c1 -W1 $name | head -n1; done",
        )
        .await;
    assert_contains(&resolved.stdout, &format!("db-1.db ({})", ips[1]));
    assert_eq!(
        resolved.stdout.matches("(192.0.2.7)").count(),
        2,
        "{resolved:?}"
    );
}

#[tokio::test]
async fn other_names_go_to_the_machines_name_server_even_on_its_loopback() {
    needs_root!();
    let script = format!(
        "printf '. {{\\nbind 127.0.0.53\\nhosts /dev/null {{\\n198.19.0.1 far.test\\n}}\\n}}\\n' > Corefile
        '{}' > coredns.out 2>&1 &
        echo nameserver 127.0.0.53 > resolv.conf
        mount --bind resolv.conf /etc/resolv.conf",
        program(programs::COREDNS).await.display()
    );
    let node = private_machine::prepare("resolver", &script).await;
    node.serve_granted(node.provider("--egress auto --pasta /no/such/pasta"))
        .await;
    let pod = PodNetwork::of(uid_of(&node.launch_ready(Pod::idle("client")).await));
    for ask in [ask_udp, ask_tcp] {
        let answer = async || summary(pod.run(|| ask(NODE, "A far.test")));
        until("the machine's answer", async || {
            answer().await == "NoError 198.19.0.1"
        })
        .await;
    }
}
