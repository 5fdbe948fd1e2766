use futures::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

async fn listener(capacity: usize) -> BoundedListener {
    BoundedListener::new(TcpListener::bind("127.0.0.1:0").await.unwrap(), capacity)
}

async fn connect(listener: &mut BoundedListener, client: Option<&str>) -> (TcpStream, Accepted) {
    let near = TcpStream::connect(listener.listener.local_addr().unwrap()).await.unwrap();
    let (far, _) = listener.next().await;
    client.inspect(|client| far.standing().prove(client));
    (near, far)
}

fn is_closed((_, far): &mut (TcpStream, Accepted)) -> bool {
    far.read_u8().now_or_never().is_some_and(|read| read.is_err())
}

#[tokio::test]
async fn room_is_made_at_the_cost_of_strangers_and_then_of_the_greediest() {
    let mut listener = listener(FAIR_SHARE + 3).await;
    let mut all = Vec::new();
    for client in [Some("modest"), None].into_iter().chain([Some("greedy"); FAIR_SHARE + 1]) {
        all.push(connect(&mut listener, client).await);
    }
    sleep(GRACE).await;
    let mut closed = Vec::new();
    for _ in 0..2 {
        all.push(connect(&mut listener, Some("new")).await);
        closed.push(Vec::from_iter((0..all.len()).filter(|place| is_closed(&mut all[*place]))));
    }
    assert_eq!(closed, [vec![1], vec![1, 2]]);
}

#[tokio::test]
async fn only_a_stranger_is_closed_for_its_silence() {
    let mut listener = listener(9).await;
    let mut both = [connect(&mut listener, None).await, connect(&mut listener, Some("known")).await];
    tokio::time::pause();
    sleep(UNPROVEN_SILENCE * 2).await;
    assert_eq!(both.each_mut().map(is_closed), [true, false]);
}

#[tokio::test]
async fn a_stranger_cannot_send_without_end() {
    let mut listener = listener(9).await;
    let (mut near, mut far) = connect(&mut listener, None).await;
    tokio::spawn(async move { near.write_all(&vec![0; 2 * MAX_UNPROVEN_BYTES]).await });
    assert!(tokio::io::copy(&mut far, &mut tokio::io::sink()).await.is_err());
}
