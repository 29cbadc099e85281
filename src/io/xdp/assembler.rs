//! The few BPF instructions that the redirect program needs, with labels for its jumps.

use std::os::fd::{AsRawFd, BorrowedFd};

const CLASS_LOAD_WIDE: u8 = 0x18;
const CLASS_LOAD_MEMORY: u8 = 0x61;
const CLASS_ALU32: u8 = 0x04;
const CLASS_JUMP: u8 = 0x05;
const CLASS_JUMP32: u8 = 0x06;
const CLASS_ALU64: u8 = 0x07;
const FROM_REGISTER: u8 = 0x08;
const ADD: u8 = 0x00;
const AND: u8 = 0x50;
const MOVE: u8 = 0xb0;
const TO_BIG_ENDIAN: u8 = 0xd8;
const CALL: u8 = 0x80;
const EXIT: u8 = 0x90;
/// In place of a source register, it marks a constant as a map's descriptor.
const MAP_DESCRIPTOR: Register = Register(1);

/// The kernel's `struct bpf_insn`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    constant: i32,
}

/// Register 0 has results, 1 to 5 have arguments, and a call keeps 6 to 9.
#[derive(Clone, Copy)]
pub struct Register(pub u8);

/// The second operand of an instruction.
#[derive(Clone, Copy)]
pub enum Operand {
    Register(Register),
    Constant(u32),
}

/// How many bits a load takes.
#[derive(Clone, Copy)]
pub enum Width {
    Bits32 = 0x00,
    Bits16 = 0x08,
    Bits8 = 0x10,
}

/// An unsigned comparison.
#[derive(Clone, Copy)]
pub enum Test {
    Above = 0x20,
    Differs = 0x50,
    Below = 0xa0,
    AtMost = 0xb0,
}

/// The target of jumps, which must be placed once.
#[derive(Clone, Copy)]
pub struct Label(usize);

/// A program that is being written.
#[derive(Default)]
pub struct Assembler {
    code: Vec<Instruction>,
    places: Vec<Option<usize>>,
    jumps: Vec<(usize, Label)>,
}

impl Assembler {
    pub fn label(&mut self) -> Label {
        self.places.push(None);
        Label(self.places.len() - 1)
    }

    pub fn place(&mut self, label: Label) {
        self.places[label.0] = Some(self.code.len());
    }

    pub fn set(&mut self, register: Register, value: Operand) {
        self.push(CLASS_ALU64 | MOVE, register, value);
    }

    pub fn set_to_map(&mut self, register: Register, map: BorrowedFd) {
        self.push_raw(CLASS_LOAD_WIDE, register, MAP_DESCRIPTOR, 0, map.as_raw_fd());
        self.push_raw(0, Register(0), Register(0), 0, 0);
    }

    pub fn add(&mut self, register: Register, amount: usize) {
        self.push(CLASS_ALU64 | ADD, register, Operand::Constant(amount as u32));
    }

    pub fn mask(&mut self, register: Register, mask: u32) {
        self.push(CLASS_ALU32 | AND, register, Operand::Constant(mask));
    }

    pub fn load(&mut self, register: Register, width: Width, base: Register, offset: usize) {
        self.push_raw(CLASS_LOAD_MEMORY | width as u8, register, base, offset as i16, 0);
    }

    /// Loads a number that is in the network's byte order.
    pub fn load_number(&mut self, register: Register, width: Width, base: Register, offset: usize) {
        self.load(register, width, base, offset);
        let bits = match width {
            Width::Bits32 => 32,
            Width::Bits16 => 16,
            Width::Bits8 => return,
        };
        self.push(CLASS_ALU32 | TO_BIG_ENDIAN, register, Operand::Constant(bits));
    }

    pub fn jump(&mut self, target: Label) {
        self.jumps.push((self.code.len(), target));
        self.push(CLASS_JUMP, Register(0), Operand::Constant(0));
    }

    /// Two registers are compared whole, since they may be pointers. A constant is compared in 32 bits.
    pub fn jump_if(&mut self, left: Register, test: Test, right: Operand, target: Label) {
        let class = if matches!(right, Operand::Register(_)) { CLASS_JUMP } else { CLASS_JUMP32 };
        self.jumps.push((self.code.len(), target));
        self.push(class | test as u8, left, right);
    }

    pub fn call(&mut self, helper: u32) {
        self.push(CLASS_JUMP | CALL, Register(0), Operand::Constant(helper));
    }

    pub fn exit(&mut self) {
        self.push(CLASS_JUMP | EXIT, Register(0), Operand::Constant(0));
    }

    /// `None` if a jump cannot reach its label.
    pub fn finish(mut self) -> Option<Vec<Instruction>> {
        for (at, Label(label)) in self.jumps {
            self.code[at].offset = self.places[label]?.checked_sub(at + 1)?.try_into().ok()?;
        }
        Some(self.code)
    }

    fn push(&mut self, code: u8, target: Register, operand: Operand) {
        match operand {
            Operand::Register(source) => self.push_raw(code | FROM_REGISTER, target, source, 0, 0),
            Operand::Constant(value) => self.push_raw(code, target, Register(0), 0, value as i32),
        }
    }

    fn push_raw(&mut self, code: u8, to: Register, from: Register, offset: i16, constant: i32) {
        // They are two bit fields.
        let (low, high) = if cfg!(target_endian = "little") { (to, from) } else { (from, to) };
        self.code.push(Instruction { code, registers: high.0 << 4 | low.0, offset, constant });
    }
}
