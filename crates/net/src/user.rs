//! Which local user owns a TCP socket. Loopback is open to everyone on a host, and only the kernel knows who calls.

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use procfs::net::TcpState;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use rustix::process::geteuid;
use tokio::net::TcpStream;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct User(pub u32);

impl User {
    /// Who is at the other end. `None` for another host or network namespace, and for a caller that has hung up:
    /// the kernel gives a closed socket to root.
    pub fn calling(socket: &TcpStream) -> Option<Self> {
        let (peer, here) = (canonical(socket.peer_addr().ok()?), canonical(socket.local_addr().ok()?));
        let is_from_this_host = peer.ip().is_loopback() || peer.ip() == here.ip();
        is_from_this_host.then(|| owner(peer, here, TcpState::Established))?
    }

    /// Who would get a connection to `address`.
    pub fn listening_at(address: SocketAddr) -> Option<Self> {
        let address = canonical(address);
        let anywhere: IpAddr =
            if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        owner(address, SocketAddr::new(anywhere, 0), TcpState::Listen)
    }

    /// This process's own user, or root.
    pub fn is_trusted(self) -> bool {
        self.0 == 0 || self.0 == geteuid().as_raw()
    }
}

impl fmt::Display for User {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "user {}", self.0)
    }
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// Sandboxes such as gVisor have no sock_diag. Elsewhere reading the whole table would be quadratic in a job's size.
fn owner(local: SocketAddr, remote: SocketAddr, state: TcpState) -> Option<User> {
    match ask_kernel(local, remote) {
        Ok((found, user)) => (found == state.to_u8()).then_some(user),
        Err(_) => search_table(local, remote, state),
    }
}

/// One socket's state and owner, by sock_diag(7).
fn ask_kernel(local: SocketAddr, remote: SocketAddr) -> io::Result<(u8, User)> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const NLM_F_REQUEST: u16 = 1;
    const IPPROTO_TCP: u8 = 6;
    const REQUEST_BYTES: u32 = 72;
    // Offsets into a reply: an nlmsghdr, and then an inet_diag_msg.
    const KIND: usize = 4;
    const STATE: usize = 17;
    const UID: usize = 80;

    let family = if local.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let padded = |ip: IpAddr| match ip {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().into(),
    };
    let (sequence_and_port, any_state, any_interface, no_cookie) = ([0; 8], [0xff; 4], [0; 4], [0xff; 8]);
    let request = [
        &REQUEST_BYTES.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &NLM_F_REQUEST.to_ne_bytes(),
        &sequence_and_port,
        &[family.as_raw() as u8, IPPROTO_TCP, 0, 0],
        &any_state,
        &local.port().to_be_bytes(),
        &remote.port().to_be_bytes(),
        &padded(local.ip()),
        &padded(remote.ip()),
        &any_interface,
        &no_cookie,
    ]
    .concat();
    let kernel = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )?;
    rustix::net::send(&kernel, &request, SendFlags::empty())?;
    let mut reply = [0; 128];
    rustix::net::recv(&kernel, &mut reply, RecvFlags::DONTWAIT)?;

    let word = |at: usize| [reply[at], reply[at + 1], reply[at + 2], reply[at + 3]];
    if reply[KIND..KIND + 2] == SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        return Ok((reply[STATE], User(u32::from_ne_bytes(word(UID)))));
    }
    // A kernel without tcp_diag says that there is no such socket, so only the table can settle that.
    Err(io::ErrorKind::NotFound.into())
}

fn search_table(local: SocketAddr, remote: SocketAddr, state: TcpState) -> Option<User> {
    let mut rows = [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
    let row = rows.find(|row| {
        let (its_local, its_remote) = (canonical(row.local_address), canonical(row.remote_address));
        let is_wildcard = its_local.ip().is_unspecified() && its_local.port() == local.port();
        row.state == state
            && (its_local == local || is_wildcard)
            && (its_remote == remote || state == TcpState::Listen)
    });
    row.map(|row| User(row.uid))
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_caller_is_known_until_it_hangs_up() {
        let us = Some(User(geteuid().as_raw()));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let caller = TcpStream::connect(address).await.unwrap();
        let (mut accepted, peer) = listener.accept().await.unwrap();

        assert_eq!((User::calling(&accepted), User::listening_at(address)), (us, us));
        assert_eq!(search_table(peer, address, TcpState::Established), us);

        drop((caller, listener));
        assert_eq!(accepted.read(&mut [0]).await.unwrap(), 0);
        assert_eq!((User::calling(&accepted), User::listening_at(address)), (None, None));
    }
}
