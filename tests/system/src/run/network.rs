//! Published ports, named servers and private networks are the only ways in or out.

use super::{shell, start};
use crate::command::assert_fails;
use nestedsgx_rig::{Cases, Run, Suite, cases, free_port};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::thread;
use std::time::Duration;

pub fn suite() -> Box<dyn Cases> {
    let cases = cases![
        many_clients_get_in_at_once_and_only_a_named_server_is_reached,
        runs_on_one_network_find_each_other_by_name,
        redis_benchmark_finishes_with_its_50_clients,
    ];
    Suite::new("run::network", || ()).cases(cases).boxed()
}

const CLIENTS: usize = 200;

fn listener() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

fn many_clients_get_in_at_once_and_only_a_named_server_is_reached(_: &mut ()) {
    let ((private, private_port), (named, named_port)) = (listener(), listener());
    let (published, closed) = (free_port(), free_port());
    // In the guest, 10.0.2.2 is QEMU's name for this machine's loopback, where `private` listens.
    let script = r#"exec perl -MIO::Socket::INET -e '
        sub call { IO::Socket::INET->new(PeerAddr => shift, Timeout => 2) }
        ($private, $named, $clients) = @ARGV;
        call("$_:$private") and die "got out" for "10.0.2.2", "127.0.0.1";
        defined sysread call("localhost:81"), $_, 1 and die "a closed port answers";
        $server = IO::Socket::INET->new(LocalPort => 80, Listen => 1000) or die;
        syswrite STDOUT, "ready\n";
        @held = map { scalar $server->accept } 1 .. $clients;
        for $client (@held) { print { $client } readline $client; close $client }
        print { call("localhost:$named") } "x" x 1e6' "$0" "$@""#;
    let options = [
        format!("--publish={published}:80"),
        format!("--reach=localhost:{named_port}"),
        format!("--reach=81:127.0.0.1:{closed}"),
    ];
    let mut command = shell(&options.each_ref().map(String::as_str), script);
    let arguments = [private_port, named_port, CLIENTS as u16];
    let run = start(command.args(arguments.map(|it| it.to_string())));
    assert!(TcpStream::connect(("127.0.0.2", published)).is_err());
    let server = thread::spawn(move || std::io::read_to_string(named.accept().unwrap().0));
    thread::scope(|scope| {
        for number in 0..CLIENTS {
            scope.spawn(move || {
                let mut stream = TcpStream::connect(("127.0.0.1", published)).unwrap();
                let limit = Duration::from_secs(200);
                stream.set_read_timeout(Some(limit)).unwrap();
                write!(stream, "{number}").unwrap();
                stream.shutdown(Shutdown::Write).unwrap();
                let mut reply = String::new();
                stream.read_to_string(&mut reply).unwrap();
                assert_eq!(reply, number.to_string());
            });
        }
    });
    let output = run.wait();
    let refused = format!("cannot reach 127.0.0.1:{closed}: Connection refused");
    assert!(output.stderr.contains(&refused));
    output.ok();
    assert_eq!(server.join().unwrap().unwrap().len(), 1_000_000);
    private.set_nonblocking(true).unwrap();
    assert!(private.accept().is_err());
}

fn runs_on_one_network_find_each_other_by_name(_: &mut ()) {
    let home = tempfile::tempdir().unwrap();
    let member = |name, script| {
        let mut command = shell(&["--network", "lab", "--name", name], script);
        command.env("XDG_STATE_HOME", home.path());
        command
    };
    // The first to start learns the second's name later.
    let server = r#"perl -MIO::Socket::INET -e '
        $server = IO::Socket::INET->new(LocalPort => 80, Listen => 1) or die;
        syswrite STDOUT, "ready\n";
        $client = $server->accept;
        print scalar gethostbyaddr($client->peeraddr, AF_INET), " ", length <$client>;
        close $client'; cat"#;
    let client = r#"uname -n; perl -MIO::Socket::INET -e '
        $server = IO::Socket::INET->new("alpha:80") or die; print $server "x" x 3e6, "\n"; <$server>'"#;
    let server = start(&mut member("alpha", server));
    let twin = member("alpha", "true").run();
    assert_fails(&twin, 125, "a machine named alpha is running");
    assert_eq!(member("beta", client).run().ok(), "beta");
    assert_eq!(server.wait().ok(), "ready\nbeta 3000001");
}

fn redis_benchmark_finishes_with_its_50_clients(_: &mut ()) {
    let port = free_port().to_string();
    let server = "exec redis-server --save '' --protected-mode no";
    let run = shell(&["--publish", &format!("{port}:6379")], server).start();
    run.await_output("Ready to accept connections");
    let mut clients = Command::new("redis-benchmark");
    clients
        .args(["-p", &port, "-t", "incr", "-n", "2000"])
        .run()
        .ok();
    let mut client = Command::new("redis-cli");
    client.args(["-p", &port, "get", "counter:__rand_int__"]);
    assert_eq!(client.run().ok(), "2000");
}
