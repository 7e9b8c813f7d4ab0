//! An ordinary application under `farnode dev --containers`, from manifests that know nothing of it.

use crate::fixtures::*;

async fn book_says(front: &str, expected: &str) {
    eventually(async || match http_get(front, "/book").await? {
        page if page.trim() == expected => Ok(()),
        page => Err(page),
    })
    .await;
}

#[tokio::test]
async fn it_keeps_its_data_and_a_release_that_does_not_listen_fails_to_roll_out() {
    needs_root!();
    let manifests = source("tests/containers/three_tiers.yaml");
    assert!(
        !std::fs::read_to_string(&manifests)
            .unwrap()
            .contains("farnode")
    );
    PUBLIC.push("library/postgres:15", &catalog::postgres());
    let rig = Rig::bare(&SHARED, "three-tiers").await;
    let dir = format!("--dir={}/dev", rig.dir.display());
    let dev = Dev::start(rig, &[&dir]).await;

    let script = format!(
        "kubectl apply -f {manifests} >&2
        kubectl get service front -o jsonpath='{{.spec.ports[0].nodePort}}'"
    );
    let front = format!("127.0.0.1:{}", dev.paste(&script).await);
    book_says(&front, "visitors: none").await;
    assert_eq!(
        http_get(&front, "/book?first").await.unwrap(),
        "visitors: first\n"
    );

    dev.paste("kubectl delete pod db-0").await;
    book_says(&front, "visitors: first").await;
    http_get(&front, "/book?second").await.unwrap();
    dev.interrupt().await;
    let dev = dev.start_again().await;
    book_says(&front, "visitors: first second").await;

    dev.paste("kubectl rollout status deployment/app").await;
    let release = r#"
        kubectl patch deployment app -p '{"spec": {"progressDeadlineSeconds": 10,
            "template": {"spec": {"containers": [{"name": "app", "env": [{"name": "PORT", "value": "9"}]}]}}}}'
        kubectl rollout status deployment/app"#;
    run(&mut dev.shell(release))
        .await
        .fails_with("exceeded its progress deadline");
    let rig = dev.rig_in_cluster("default").await;
    let mut pods = rig.list("pods", "labelSelector=app=app").await;
    pods.retain(|pod| pod["spec"]["containers"][0]["env"][0]["value"] == "9");
    let new = name_of(&pods[0]);
    assert_contains(&rig.event(new, "Unhealthy").await, "refused");
    assert!(!is_ready(
        &rig.wait("pods", new, |pod| phase(pod) == "Running").await
    ));
    for _ in 0..6 {
        assert_eq!(
            http_get(&front, "/book").await.unwrap(),
            "visitors: first second\n"
        );
    }
    dev.interrupt().await;
}
