//! Tells an Ethernet link that an address is now ours.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV6};

use socket2::{Domain, Protocol, SockAddr, SockAddrStorage, Socket, Type};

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
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: the storage has room for any address, and then holds one of this family and length.
    let everyone = unsafe {
        *storage.view_as() = everyone;
        SockAddr::new(storage, size_of_val(&everyone) as u32)
    };
    let socket = Socket::new(Domain::PACKET, Type::DGRAM, None)?;
    socket.send_to(&packet, &everyone).map(drop)
}

/// An unsolicited neighbour advertisement (RFC 4861, section 7.2.6). Linux adds the checksum.
fn send_advertisement(address: Ipv6Addr, interface: i32, hardware: [u8; 6]) -> io::Result<()> {
    const OVERRIDING: [u8; 8] = [136, 0, 0, 0, 0x20, 0, 0, 0];
    const TARGETS_HARDWARE: [u8; 2] = [2, 1];
    const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
    let socket = Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6))?;
    // Any other is taken for a packet that a router has forwarded.
    socket.set_multicast_hops_v6(255)?;
    let ip = address.octets();
    let packet = [&OVERRIDING[..], &ip, &TARGETS_HARDWARE, &hardware].concat();
    let everyone = SocketAddrV6::new(ALL_NODES, 0, 0, interface as u32);
    socket.send_to(&packet, &everyone.into()).map(drop)
}

pub fn send(address: IpAddr, interface: i32, hardware: [u8; 6]) -> io::Result<()> {
    match address {
        IpAddr::V4(address) => send_arp(address, interface, hardware),
        IpAddr::V6(address) => send_advertisement(address, interface, hardware),
    }
}
