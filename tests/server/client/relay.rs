//! Stands in for a server, on its TCP and UDP ports, and mistreats the datagrams of replies.

use std::collections::HashMap;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex};
use std::{io, thread};

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::harness::{Server, private_address};

type Addressed = (Vec<u8>, SocketAddr);

#[derive(Default)]
pub struct Traffic {
    /// Each datagram's port and text.
    pub requests: Vec<(u16, String)>,
    /// The chance of each of a loss, a copy, and a delay behind later datagrams.
    pub fault_rate: f64,
    /// If set, each reply is kept, and sent again for the next request with its id.
    pub echoes: Option<HashMap<[u8; 2], Addressed>>,
    /// Each request is first answered with this, from another port.
    pub forgery: Option<&'static str>,
}

pub fn relay(server: &Server) -> (String, Arc<Mutex<Traffic>>) {
    let (address, behind, traffic) =
        (private_address(), server.address(), Arc::<Mutex<Traffic>>::default());
    let listener = TcpListener::bind(address).unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(behind).unwrap();
            for (from, to) in [(&client, &server), (&server, &client)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                to.set_nodelay(true).unwrap();
                thread::spawn(move || io::copy(&mut from, &mut to));
            }
        }
    });
    for port in server.addresses("udp") {
        let (front, traffic) =
            (UdpSocket::bind((address.ip(), port.port())).unwrap(), Arc::clone(&traffic));
        thread::spawn(move || pass(&front, port, &traffic));
    }
    (address.to_string(), traffic)
}

/// It takes one request at a time, so that it knows whom each reply is for.
fn pass(front: &UdpSocket, server: SocketAddr, traffic: &Mutex<Traffic>) {
    let back = UdpSocket::bind((server.ip(), 0)).unwrap();
    socket2::SockRef::from(&back).set_recv_buffer_size(4 << 20).unwrap();
    let (mut random, mut room, mut delayed) = (SmallRng::seed_from_u64(1), [0; 1400], Vec::new());
    while let Ok((count, client)) = front.recv_from(&mut room) {
        let (id, mut state) = ([room[0], room[1]], traffic.lock().unwrap());
        state.requests.push((server.port(), String::from_utf8_lossy(&room[8..count]).into()));
        if let Some((echo, to)) = state.echoes.as_mut().and_then(|echoes| echoes.remove(&id)) {
            front.send_to(&echo, to).unwrap();
        }
        if let Some(forgery) = state.forgery {
            let forged = [&id[..], &[0, 0, 0, 1, 0, 0], forgery.as_bytes()].concat();
            UdpSocket::bind((front.local_addr().unwrap().ip(), 0))
                .unwrap()
                .send_to(&forged, client)
                .unwrap();
        }
        back.send_to(&room[..count], server).unwrap();
        loop {
            let count = back.recv(&mut room).unwrap();
            let datagram = (room[..count].to_vec(), client);
            state.echoes.iter_mut().for_each(|echoes| drop(echoes.insert(id, datagram.clone())));
            let mut happens = || random.random_bool(state.fault_rate);
            let leaving = match [happens(), happens(), happens()] {
                [true, ..] => Vec::new(),
                [_, true, _] => vec![datagram.clone(), datagram],
                [.., true] => vec![datagram]
                    .into_iter()
                    .filter_map(|late| std::mem::replace(&mut delayed, vec![late]).pop())
                    .collect(),
                _ => [datagram].into_iter().chain(delayed.pop()).collect(),
            };
            leaving.iter().for_each(|(bytes, to)| drop(front.send_to(bytes, to)));
            if u16::from_be_bytes([room[2], room[3]]) + 1 == u16::from_be_bytes([room[4], room[5]])
            {
                break;
            }
        }
    }
}
