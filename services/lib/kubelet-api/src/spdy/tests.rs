use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::{codec::MAX_FRAME_BYTES, *};

fn encoded(frames: impl IntoIterator<Item = Frame>) -> Vec<u8> {
    let (mut encoder, mut output) = (Encoder::default(), Vec::new());
    frames
        .into_iter()
        .for_each(|frame| encoder.encode(&frame, &mut output));
    output
}

fn decoded(input: &[u8], piece: usize) -> Result<Vec<Frame>, codec::Error> {
    let (mut decoder, mut buffer, mut frames) = (Decoder::default(), BytesMut::new(), Vec::new());
    for piece in input.chunks(piece) {
        buffer.extend_from_slice(piece);
        while let Some(frame) = decoder.decode(&mut buffer)? {
            frames.push(frame);
        }
    }
    Ok(frames)
}

fn frame() -> impl Strategy<Value = Frame> {
    let (stream, text) = (0..1u32 << 31, || {
        vec(proptest::char::range('a', 'z'), 0..40).prop_map(String::from_iter)
    });
    prop_oneof![
        (stream.clone(), vec((text(), text()), 0..5), any::<bool>()).prop_map(
            |(stream, headers, fin)| Frame::Open {
                stream,
                headers,
                fin
            }
        ),
        (stream.clone(), vec(any::<u8>(), 0..300), any::<bool>()).prop_map(
            |(stream, data, fin)| Frame::Data {
                stream,
                data: data.into(),
                fin
            }
        ),
        (stream.clone(), any::<u32>()).prop_map(|(stream, status)| Frame::Reset { stream, status }),
        stream.prop_map(|stream| Frame::Reply { stream }),
        any::<u32>().prop_map(Frame::Ping),
        Just(Frame::GoAway),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn frames_survive_being_cut_anywhere(frames in vec(frame(), 0..12), piece in 1..200usize) {
        prop_assert_eq!(decoded(&encoded(frames.clone()), piece), Ok(frames));
    }

    #[test]
    fn damaged_input_gives_the_same_answer_however_it_is_cut(frames in vec(frame(), 1..8), damage in vec(any::<(usize, u8)>(), 1..4), piece in 1..50usize) {
        let mut input = encoded(frames);
        let length = input.len();
        damage.into_iter().for_each(|(at, byte)| input[at % length] = byte);
        prop_assert_eq!(decoded(&input, piece), decoded(&input, length));
    }
}

fn open(stream: u32) -> Frame {
    Frame::Open {
        stream,
        headers: Vec::new(),
        fin: false,
    }
}

/// Sends the bytes to a server that keeps every stream and reads none. Returns its end, and whether all were taken.
async fn serve_unread(input: Vec<u8>) -> (String, bool) {
    let (client, server) = tokio::io::duplex(1 << 16);
    let (mut answers, mut requests) = tokio::io::split(client);
    let hoard = async |mut streams: mpsc::Receiver<Stream>| {
        let mut kept = Vec::new();
        while streams.recv_many(&mut kept, 1).await > 0 {}
    };
    let mut sink = tokio::io::sink();
    let (served, sent, _) = tokio::join!(
        serve(
            server,
            Patience {
                idle: Duration::from_secs(3600),
                stall: Duration::from_secs(300)
            },
            hoard
        ),
        requests.write_all(&input),
        tokio::io::copy(&mut answers, &mut sink)
    );
    (served.unwrap_err().to_string(), sent.is_ok())
}

#[tokio::test(start_paused = true)]
async fn passing_a_limit_closes_the_connection() {
    let bomb = Frame::Open {
        stream: 1,
        headers: vec![("a".into(), "x".repeat(20 << 20))],
        fin: false,
    };
    assert!(encoded([bomb.clone()]).len() < MAX_FRAME_BYTES);
    for (input, words) in [
        (
            encoded([Frame::Data {
                stream: 1,
                data: vec![0; MAX_FRAME_BYTES + 1].into(),
                fin: false,
            }])[..8]
                .to_vec(),
            "frame is larger",
        ),
        (encoded([bomb]), "headers are larger"),
        (
            encoded((0..=MAX_STREAMS as u32).map(|index| open(index * 2 + 1))),
            "more than 1024 streams",
        ),
        (encoded([open(3), open(3)]), "stream's ID"),
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "frame is larger"),
        (encoded([open(1), Frame::Ping(1)]), "idle"),
    ] {
        let (error, _) = serve_unread(input).await;
        assert!(error.contains(words), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_not_read_stops_the_connection_from_being_read() {
    let data = |bytes: usize| {
        (0..bytes >> 15).map(|_| Frame::Data {
            stream: 1,
            data: vec![0; 1 << 15].into(),
            fin: false,
        })
    };
    assert!(
        serve_unread(encoded([open(1)].into_iter().chain(data(INBOUND_BYTES))))
            .await
            .1
    );
    let (error, all_taken) = serve_unread(encoded(
        [open(1)].into_iter().chain(data(INBOUND_BYTES + (1 << 20))),
    ))
    .await;
    assert!(!all_taken && error.contains("not been taken"), "{error}");
}
