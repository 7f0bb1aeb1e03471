//! Loopback, and the fixed addresses of QEMU's user networking.

use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;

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

fn set(name: &str, request: libc::Ioctl, ifr_ifru: libc::__c_anonymous_ifr_ifru) -> io::Result<()> {
    let ifr_name = std::array::from_fn(|i| {
        name.as_bytes()
            .get(i)
            .map_or(0, |&byte| byte as libc::c_char)
    });
    // SAFETY: every SIOCSIF request takes an `ifreq`.
    unsafe { ioctl(request, &libc::ifreq { ifr_name, ifr_ifru }) }
}

pub fn configure(has_card: bool) -> io::Result<()> {
    use libc::__c_anonymous_ifr_ifru as Value;
    let up = Value {
        ifru_flags: libc::IFF_UP as libc::c_short,
    };
    set("lo", libc::SIOCSIFFLAGS, up)?;
    if !has_card {
        return Ok(());
    }
    set(
        "eth0",
        libc::SIOCSIFADDR,
        Value {
            ifru_addr: socket_address(GUEST),
        },
    )?;
    set(
        "eth0",
        libc::SIOCSIFNETMASK,
        Value {
            ifru_netmask: socket_address(NETMASK),
        },
    )?;
    set("eth0", libc::SIOCSIFFLAGS, up)?;
    // SAFETY: `rtentry` holds only integers and a pointer that may be null.
    let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
    route.rt_dst = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_genmask = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_gateway = socket_address(GATEWAY);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: SIOCADDRT takes an `rtentry`.
    unsafe { ioctl(libc::SIOCADDRT, &route) }
}
