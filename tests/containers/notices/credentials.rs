//! Credentials, signatures, the documented IAM policy, and settings that are wrong.

use std::fs;

use super::{
    messages,
    moto::{MOTO, Moto, element},
    reader::Reader,
    stub::*,
};
use crate::fixtures::*;

async fn reader(name: &str) -> Reader {
    Reader::new(Rig::bare(&SHARED, name).await, &MOTO).await
}

impl Reader {
    fn write(&self, name: &str, content: &str) -> String {
        let path = self.rig.dir.join(name);
        fs::write(&path, content).unwrap();
        path.display().to_string()
    }

    /// Has a new process take one message, and returns the key ID that signed its last call.
    async fn key_used_with(&self, variables: &[(&str, &str)]) -> String {
        self.start_with("notices", "--log-format json", variables);
        self.send(json!({"Event": "autoscaling:TEST_NOTIFICATION"}))
            .await;
        self.wait_for_queued(0).await;
        self.rig.kill("notices");

        let call = self.stub.calls(DELETE).pop().unwrap();
        if let Some(token) = call.headers.get("x-amz-security-token") {
            assert!(!self.rig.log("notices").contains(token.to_str().unwrap()));
        }
        let signature = call.headers["authorization"].to_str().unwrap();
        signature.split(['=', '/']).nth(1).unwrap().to_owned()
    }
}

#[tokio::test]
async fn credentials_are_found_where_the_aws_tools_look() {
    let reader = reader("notice-keys").await;
    reader.write(
        "aws-credentials",
        "[default]\naws_access_key_id = default-s3cr3t\naws_secret_access_key = s3cr3t\n\
         [named]\r\naws_access_key_id=named-s3cr3t\r\naws_secret_access_key=s3cr3t\r\n",
    );
    let printed =
        json!({"Version": 1, "AccessKeyId": "process-s3cr3t", "SecretAccessKey": "s3cr3t"});
    let printed = reader.write("printed", &printed.to_string());
    reader.write(
        "aws-config",
        &format!("[profile run]\ncredential_process = /bin/cat {printed}\n"),
    );

    assert_eq!(
        reader.key_used_with(&super::reader::KEYS).await,
        "variables-s3cr3t"
    );
    assert_eq!(reader.key_used_with(&[]).await, "default-s3cr3t");
    assert_eq!(
        reader.key_used_with(&[("AWS_PROFILE", "named")]).await,
        "named-s3cr3t"
    );
    assert_eq!(
        reader.key_used_with(&[("AWS_PROFILE", "run")]).await,
        "process-s3cr3t"
    );

    let token = reader.write("token", "identity-s3cr3t");
    let web_identity = [
        ("AWS_WEB_IDENTITY_TOKEN_FILE", token.as_str()),
        ("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/notices"),
    ];
    assert!(
        reader
            .key_used_with(&web_identity)
            .await
            .starts_with("ASIA")
    );
    let assume = "AssumeRoleWithWebIdentity";
    assert_eq!(
        reader.stub.calls(assume)[0].form["WebIdentityToken"],
        "identity-s3cr3t"
    );

    // A role that is refused is reported, and no other identity takes its place.
    reader
        .stub
        .state()
        .mishaps
        .insert(assume, Mishap::Refuse("AccessDenied"));
    reader.start_with("notices", "", &web_identity);
    reader
        .rig
        .wait_for_log("notices", "AWS_ROLE_ARN: AWS answered AccessDenied")
        .await;
}

#[tokio::test]
async fn a_containers_endpoint_gives_credentials_and_is_asked_again_before_they_expire() {
    let reader = reader("notice-container").await;
    let give_keys = async |headers: http::HeaderMap| {
        assert_eq!(headers["authorization"], "pod-s3cr3t");
        let now = jiff::Timestamp::now();
        let keys = json!({
            "AccessKeyId": format!("container-s3cr3t-{}", now.as_millisecond()),
            "SecretAccessKey": "s3cr3t",
            "Token": "s3cr3t",
            "Expiration": now + jiff::SignedDuration::from_secs(60),
        });
        keys.to_string()
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/keys", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(give_keys)).into_future());

    let token = reader.write("token", "pod-s3cr3t");
    let variables = [
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", url.as_str()),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", token.as_str()),
    ];
    // With no taint service, this message is held and hidden again and again.
    reader.send(messages::spot("i-0abc")).await;
    reader.start_with("notices", "", &variables);
    reader.stub.wait_for(HIDE, 3).await;

    let key_of = |call: &Call| {
        let signature = call.headers["authorization"].to_str().unwrap();
        signature.split(['=', '/']).nth(1).unwrap().to_owned()
    };
    let first = key_of(&reader.stub.calls(RECEIVE)[0]);
    assert!(first.starts_with("container-"), "{first}");
    assert_ne!(key_of(&reader.stub.calls(HIDE)[2]), first);
}

#[tokio::test]
async fn without_credentials_or_with_refused_ones_it_is_not_ready_and_says_why() {
    let reader = reader("notice-refused").await;
    reader.start_with("notices", "", &[]);
    reader
        .rig
        .wait_for_log("notices", "found no AWS credentials")
        .await;
    assert_eq!(reader.rig.metric("notices", "farnode_ready").await, Some(0));

    reader
        .stub
        .state()
        .mishaps
        .insert(RECEIVE, Mishap::Refuse("SignatureDoesNotMatch"));
    reader.write(
        "aws-credentials",
        "[default]\naws_access_key_id=s3cr3t\naws_secret_access_key=a\n",
    );
    reader
        .rig
        .wait_for_log("notices", "SignatureDoesNotMatch; check the credentials")
        .await;

    reader.stub.state().mishaps.clear();
    reader
        .rig
        .wait_for_log("notices", "reading the queue")
        .await;
}

#[tokio::test]
async fn moto_accepts_our_signatures_and_the_documented_policy_suffices() {
    // A moto that checks signatures would refuse the other tests' calls.
    let moto = Moto::start("moto-with-iam");
    let rig = Rig::new("notice-policy").await;
    rig.start("cache", "informer-cache");
    rig.taint("").await;
    let node =
        json!({"metadata": {"name": rig.name}, "spec": {"providerID": "aws:///a/i-0ddba11"}});
    rig.create("nodes", node).await;
    let reader = Reader::new(rig, &moto).await;
    reader.send(messages::state("i-0ddba11", "running")).await;
    reader.send(messages::spot("i-theirs")).await;

    let page = fs::read_to_string(source("docs/notices.md")).unwrap();
    let mut blocks = page
        .split("```")
        .filter_map(|block| block.strip_prefix("json"));
    let policy = blocks
        .find(|block| block.contains("sqs:ReceiveMessage"))
        .unwrap();
    let mut policy: Value = serde_json::from_str(policy).unwrap();
    for statement in policy["Statement"].as_array_mut().unwrap() {
        statement["Resource"] = "*".into();
    }
    let user = ("UserName", "notices");
    moto.query("iam", "CreateUser", &[user]).await;
    let put = [
        user,
        ("PolicyName", "notices"),
        ("PolicyDocument", &policy.to_string()),
    ];
    moto.query("iam", "PutUserPolicy", &put).await;
    let keys = moto.query("iam", "CreateAccessKey", &[user]).await;
    moto.enforce_iam().await;

    let id = ("AWS_ACCESS_KEY_ID", element(&keys, "AccessKeyId"));
    reader.start_with("impostor", "", &[id, ("AWS_SECRET_ACCESS_KEY", "wrong")]);
    reader
        .rig
        .wait_for_log("impostor", "SignatureDoesNotMatch")
        .await;
    reader.rig.kill("impostor");

    let key = ("AWS_SECRET_ACCESS_KEY", element(&keys, "SecretAccessKey"));
    reader.start_with("notices", "", &[id, key]);
    reader.wait_for_outcomes("state", "withdrawn", 1).await;
    reader.wait_for_outcomes("spot", "unclaimed", 1).await;
    let log = reader.rig.log("notices");
    assert!(!log.contains("WARN") && !log.contains(key.1), "{log}");
    for action in [HEARTBEAT, COMPLETE] {
        assert_contains(&policy.to_string(), &format!("autoscaling:{action}"));
    }
}

#[tokio::test]
async fn a_wrong_flag_or_setting_gets_one_clear_error() {
    let reader = reader("notice-flags").await;
    let malformed = reader.write("malformed", "aws_secret_access_key s3cr3t");
    let cases = [
        ("FARNODE_VISIBILITY_TIMEOUT", "1s", "from 2s to 1h"),
        ("FARNODE_HOOK_TIMEOUT", "3d", "48h at most"),
        ("FARNODE_HEARTBEAT_INTERVAL", "0s", "longer than zero"),
        ("FARNODE_AUTO_SCALING_GROUP", "*-workers", "followed by *"),
        ("AWS_REGION", "", "set AWS_REGION"),
        (
            "AWS_ENDPOINT_URL_EC2",
            "127.0.0.1:1",
            "AWS_ENDPOINT_URL_EC2 must be a URL",
        ),
        ("AWS_CA_BUNDLE", &malformed, "cannot read certificates"),
        (
            "AWS_SHARED_CREDENTIALS_FILE",
            &malformed,
            "credentials file is malformed",
        ),
    ];
    for (variable, value, words) in cases {
        let mut command = tokio::process::Command::from(reader.command("notices", ""));
        let error = run(command.env(variable, value))
            .await
            .fails_with(words)
            .stderr;
        assert!(
            error.lines().count() == 1 && !error.contains("s3cr3t"),
            "{error}"
        );
    }
}
