//! Tells an Ethernet link that an address is now ours.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV6, UdpSocket};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

fn checked(result: isize) -> io::Result<isize> {
    match result {
        0.. => Ok(result),
        _ => Err(io::Error::last_os_error()),
    }
}

fn socket(family: i32, kind: i32, protocol: i32) -> io::Result<OwnedFd> {
    // SAFETY: it takes no pointer.
    let file = unsafe { libc::socket(family, kind | libc::SOCK_CLOEXEC, protocol) };
    checked(file as isize)?;
    // SAFETY: the descriptor is new.
    Ok(unsafe { OwnedFd::from_raw_fd(file) })
}

/// An ARP announcement (RFC 5227, section 2.3): a request for our own address.
fn send_arp(address: Ipv4Addr, interface: i32, hardware: [u8; 6]) -> io::Result<()> {
    const REQUEST_OVER_ETHERNET: [u8; 8] = [0, 1, 8, 0, 6, 4, 0, 1];
    let ip = address.octets();
    let packet = [&REQUEST_OVER_ETHERNET[..], &hardware, &ip, &[0; 6], &ip].concat();
    let everyone = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ARP as u16).to_be(),
        sll_ifindex: interface,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 6,
        sll_addr: [0xff; 8],
    };
    let socket = socket(libc::AF_PACKET, libc::SOCK_DGRAM, 0)?;
    // SAFETY: each pointer is to as many bytes as are given.
    let sent = unsafe {
        libc::sendto(
            socket.as_raw_fd(),
            packet.as_ptr().cast(),
            packet.len(),
            0,
            (&raw const everyone).cast(),
            size_of_val(&everyone) as u32,
        )
    };
    checked(sent).map(drop)
}

/// An unsolicited neighbour advertisement (RFC 4861, section 7.2.6). Linux adds the checksum.
fn send_advertisement(address: Ipv6Addr, interface: i32, hardware: [u8; 6]) -> io::Result<()> {
    const OVERRIDING: [u8; 8] = [136, 0, 0, 0, 0x20, 0, 0, 0];
    const TARGETS_HARDWARE: [u8; 2] = [2, 1];
    const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
    // Any other is taken for a packet that a router has forwarded.
    let hops: i32 = 255;
    let socket = socket(libc::AF_INET6, libc::SOCK_RAW, libc::IPPROTO_ICMPV6)?;
    // SAFETY: the pointer is to as many bytes as are given.
    let result = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_IPV6,
            libc::IPV6_MULTICAST_HOPS,
            (&raw const hops).cast(),
            size_of_val(&hops) as u32,
        )
    };
    checked(result as isize)?;
    let ip = address.octets();
    let packet = [&OVERRIDING[..], &ip, &TARGETS_HARDWARE, &hardware].concat();
    let everyone = SocketAddrV6::new(ALL_NODES, 0, 0, interface as u32);
    UdpSocket::from(socket).send_to(&packet, everyone).map(drop)
}

pub fn send(address: IpAddr, interface: i32, hardware: [u8; 6]) -> io::Result<()> {
    match address {
        IpAddr::V4(address) => send_arp(address, interface, hardware),
        IpAddr::V6(address) => send_advertisement(address, interface, hardware),
    }
}
