//! Loopback, the fixed addresses of QEMU's user networking, and the card on a private network.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;

use libc::__c_anonymous_ifr_ifru as Value;
use nestedsgx_init::{Card, Job};

/// Each packet costs a simulated machine far more than each byte.
const PRIVATE_MTU: i32 = 32000;
const GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 0);
/// QEMU lets nothing through it but replies to clients of published ports.
const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);

fn socket_address(address: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    // The port comes first.
    sa_data[2..6].copy_from_slice(&address.octets().map(|octet| octet as libc::c_char));
    libc::sockaddr {
        sa_family: libc::AF_INET as libc::sa_family_t,
        sa_data,
    }
}

/// # Safety
/// `T` must be the structure that `request` takes.
unsafe fn ioctl<T>(request: libc::Ioctl, argument: &T) -> io::Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    // SAFETY: the caller vouches for the type, and the requests used here only read it.
    match unsafe { libc::ioctl(socket.as_raw_fd(), request, std::ptr::from_ref(argument)) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn set(name: &str, request: libc::Ioctl, ifr_ifru: Value) -> io::Result<()> {
    let ifr_name = std::array::from_fn(|i| {
        name.as_bytes()
            .get(i)
            .map_or(0, |&byte| byte as libc::c_char)
    });
    // SAFETY: every SIOCSIF request takes an `ifreq`.
    unsafe { ioctl(request, &libc::ifreq { ifr_name, ifr_ifru }) }
}

fn bring_up(name: &str, address: Ipv4Addr, netmask: Ipv4Addr) -> io::Result<()> {
    let (ifru_addr, ifru_netmask) = (socket_address(address), socket_address(netmask));
    let ifru_flags = libc::IFF_UP as libc::c_short;
    set(name, libc::SIOCSIFADDR, Value { ifru_addr })?;
    set(name, libc::SIOCSIFNETMASK, Value { ifru_netmask })?;
    set(name, libc::SIOCSIFFLAGS, Value { ifru_flags })
}

fn join(card: &Card) -> io::Result<()> {
    for entry in fs::read_dir("/sys/class/net")? {
        let entry = entry?;
        if fs::read_to_string(entry.path().join("address"))?.trim_end() == card.mac {
            let name = entry.file_name().to_string_lossy().into_owned();
            let ifru_mtu = PRIVATE_MTU;
            set(&name, libc::SIOCSIFMTU, Value { ifru_mtu })?;
            return bring_up(&name, card.address, NETMASK);
        }
    }
    Err(io::Error::other("the private network's card is missing"))
}

pub fn configure(job: &Job) -> io::Result<()> {
    let ifru_flags = libc::IFF_UP as libc::c_short;
    set("lo", libc::SIOCSIFFLAGS, Value { ifru_flags })?;
    let addresses = job.reached.iter().filter_map(|server| server.address);
    let addresses: BTreeSet<_> = addresses.filter(|it| !it.is_loopback()).collect();
    for (index, address) in addresses.into_iter().enumerate() {
        bring_up(&format!("lo:{index}"), address, Ipv4Addr::BROADCAST)?;
    }
    job.card.as_ref().map(join).transpose()?;
    let names: Vec<_> = job
        .reached
        .iter()
        .filter_map(|it| it.name.clone())
        .collect();
    if job.card.is_some() || !names.is_empty() {
        crate::hosts::install(job.card.as_ref().map_or("", |it| &it.members), &names)?;
    }
    if job.is_published {
        bring_up("eth0", GUEST, NETMASK)?;
        route_through_gateway()?;
    }
    Ok(())
}

fn route_through_gateway() -> io::Result<()> {
    // SAFETY: `rtentry` holds only integers and a pointer that may be null.
    let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
    route.rt_dst = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_genmask = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_gateway = socket_address(GATEWAY);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: SIOCADDRT takes an `rtentry`.
    unsafe { ioctl(libc::SIOCADDRT, &route) }
}
