// The CUPTI callback. It copies each call of the CUDA driver into a queue, which driver_queue.py reads.
//
// It never takes the GIL, or any other lock: the library that made the call may hold a lock that a Python thread is
// waiting for. Warp's Clang compiles it with no system headers, so it reaches other code through `Functions`.

typedef unsigned long long word;

// The declarations from here to `Queue` are mirrored in driver_queue.py.
enum Field { STREAM, EVENT, GRAPH, NODE, OTHER, TARGET, SOURCE, SIZE, FLAGS, KERNEL, PARAMETERS, EXTRA, FIELD_COUNT };
enum Kind { ORDER, WORK, HOST_FUNCTION, CAPTURE };
enum Muted { IN_OPERATOR = 1, WHOLLY = 2 };

struct Layout {
    signed char parameter[FIELD_COUNT];  // which of the call's 8-byte words holds each field, or -1
    signed char member[FIELD_COUNT];     // if that word is a pointer: which word behind it holds the field, or -1
    signed char kind, is_per_thread;
};

struct Call {
    Call* earlier;
    word number, thread, muted;
    int result, gpu, stream_flags, address_count;  // the last two are -1 if the driver does not report them
    word fields[FIELD_COUNT];
    void* stack[16];
    char kernel_name[96];
    word addresses[128];
};

struct Functions {
    void* (*calloc)(word, word);
    void (*free)(void*);
    void* backtrace;
    word (*PyThread_get_thread_ident)();
    word (*PyThread_tss_get)(void*);
    int (*PyThread_tss_set)(void*, word);
    long (*PyThread_start_new_thread)(void (*)(void*), void*);
    int (*Py_AddPendingCall)(int (*)(void*), void*);
    int (*PyGILState_Ensure)();
    void (*PyGILState_Release)(int);
    void* (*PyObject_CallNoArgs)(void*);
    void (*Py_DecRef)(void*);
    void (*PyErr_Clear)();
    int (*cuCtxGetDevice)(int*);
    int (*cuStreamIsCapturing)(word, int*);
    int (*cuStreamGetFlags)(word, int*);
    int (*cuLaunchHostFunc)(word, void (*)(void*), void*);
    int (*cuFuncGetParamInfo)(word, word, word*, word*);
    int (*cuKernelGetParamInfo)(word, word, word*, word*);
};

struct Queue {
    Call* latest;
    word length, lost, is_open, main_thread, main_is_asked, helper_is_running;
    word lowest_address;  // a smaller word among a kernel's arguments is taken for a number
    void* reader;
    void* muted_key;
    Functions call;
    Layout layouts[2048];  // by CUPTI's number for the call
};

// CUpti_CallbackData
struct Callback {
    int is_exit;
    const char* function_name;
    const word* parameters;
    const int* result;
    const char* kernel_name;
    void* context;
    unsigned context_id;
    Call** kept;  // CUPTI preserves this from a call's entry to its exit
};

static const word MOST_CALLS = 250000, SOME_CALLS = 256, MANY_CALLS = 4096, PER_THREAD_STREAM = 2;
static const word INSIDE_A_STRUCT = 1ull << 63;

static Queue queue;

static word exchange(word* place, word value) { return __atomic_exchange_n(place, value, __ATOMIC_SEQ_CST); }

static int run_reader() {
    void* result = queue.call.PyObject_CallNoArgs(queue.reader);
    queue.call.Py_DecRef(result);
    return result ? 0 : -1;
}

// Python runs this as soon as the library returns to it, so the reader finds the line that made the call.
static int read_on_main_thread(void*) {
    exchange(&queue.main_is_asked, 0);
    return run_reader();
}

static void read_on_helper_thread(void*) {
    int state = queue.call.PyGILState_Ensure();
    if (run_reader()) queue.call.PyErr_Clear();
    queue.call.PyGILState_Release(state);
    exchange(&queue.helper_is_running, 0);
}

static void publish(Call* call, bool needs_its_line) {
    bool is_main = call->thread == queue.main_thread;
    word length = __atomic_add_fetch(&queue.length, 1, __ATOMIC_SEQ_CST);
    call->earlier = __atomic_load_n(&queue.latest, __ATOMIC_SEQ_CST);
    while (!__atomic_compare_exchange_n(&queue.latest, &call->earlier, call, true, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {}
    if (!queue.is_open || !(needs_its_line || length > SOME_CALLS)) return;
    if (is_main && length < MANY_CALLS) {
        if (!exchange(&queue.main_is_asked, 1) && queue.call.Py_AddPendingCall(read_on_main_thread, nullptr))
            exchange(&queue.main_is_asked, 0);
    } else if (!exchange(&queue.helper_is_running, 1)) {
        if (queue.call.PyThread_start_new_thread(read_on_helper_thread, nullptr) == -1)
            exchange(&queue.helper_is_running, 0);
    }
}

static Call* new_call(word number, word muted) {
    Call* call = queue.length < MOST_CALLS ? (Call*)queue.call.calloc(1, sizeof(Call)) : nullptr;
    if (!call) {
        exchange(&queue.lost, 1);
        return nullptr;
    }
    call->number = number;
    call->muted = muted;
    call->thread = queue.call.PyThread_get_thread_ident();
    return call;
}

static void copy_fields(Call* call, const word* parameters) {
    const Layout& layout = queue.layouts[call->number];
    for (int field = 0; field < FIELD_COUNT; field++) {
        word value = layout.parameter[field] < 0 ? 0 : parameters[layout.parameter[field]];
        bool is_behind_a_pointer = layout.member[field] >= 0;
        call->fields[field] = is_behind_a_pointer && value ? ((const word*)value)[layout.member[field]] : value;
    }
    word& stream = call->fields[STREAM];
    if (!stream && layout.is_per_thread) stream = PER_THREAD_STREAM;
    queue.call.cuCtxGetDevice(&call->gpu);
    // The stream may be gone when the call is read, so query its flags now, unless that would invalidate a capture.
    int is_capturing = 0;
    if (stream >= PER_THREAD_STREAM && (queue.call.cuStreamIsCapturing(stream, &is_capturing) || is_capturing ||
                                        queue.call.cuStreamGetFlags(stream, &call->stream_flags)))
        call->stream_flags = -1;
}

static void copy_addresses(Call* call, const void* bytes, word size) {
    for (word offset = 0; offset + sizeof(word) <= size; offset += sizeof(word)) {
        word value;
        __builtin_memcpy(&value, (const char*)bytes + offset, sizeof(word));
        bool may_be_address = value >= queue.lowest_address && !(value >> 48);
        if (may_be_address && call->address_count < int(sizeof call->addresses / sizeof(word)))
            call->addresses[call->address_count++] = size == sizeof(word) ? value : value | INSIDE_A_STRUCT;
    }
}

// Keeps each word of a kernel's arguments that could be an address.
static void copy_arguments(Call* call) {
    if ((int)call->fields[FLAGS]) return;  // a graph node that is not a kernel node
    word kernel = call->fields[KERNEL] ? call->fields[KERNEL] : call->fields[SOURCE], offset, size = 0, index = 0;
    if (auto arguments = (const void* const*)call->fields[PARAMETERS]) {
        auto describe = queue.call.cuFuncGetParamInfo;
        if (describe(kernel, 0, &offset, &size)) describe = queue.call.cuKernelGetParamInfo;
        for (; !describe(kernel, index, &offset, &size); index++) copy_addresses(call, arguments[index], size);
        if (!index) call->address_count = -1;
    } else if (auto extra = (const word*)call->fields[EXTRA]) {
        const word BUFFER = 1, BUFFER_SIZE = 2;  // CU_LAUNCH_PARAM_BUFFER_POINTER and its size
        const void* buffer = nullptr;
        for (; extra[0]; extra += 2) {
            if (extra[0] == BUFFER) buffer = (const void*)extra[1];
            if (extra[0] == BUFFER_SIZE) size = *(const word*)extra[1];
        }
        if (buffer) copy_addresses(call, buffer, size);
    }
}

static void host_function_reached(void* call) { publish((Call*)call, false); }

// JAX waits for work by queueing a host function. Queue ours just before it, to record that the work has finished.
// Ours may run before JAX's call returns, so first publish a separate entry which says that it is queued.
static void precede_host_function(word number, const word* parameters) {
    Call *queued = new_call(number, 0), *reached = new_call(0, 0);
    if (queued && reached) {
        copy_fields(queued, parameters);
        if (queued->stream_flags >= 0) {
            word stream = queued->fields[STREAM];
            queued->fields[OTHER] = reached->fields[OTHER] = (word)reached;
            publish(queued, false);
            queued = nullptr;
            queue.call.PyThread_tss_set(queue.muted_key, WHOLLY);
            if (!queue.call.cuLaunchHostFunc(stream, host_function_reached, reached)) reached = nullptr;
            queue.call.PyThread_tss_set(queue.muted_key, 0);
        }
    }
    queue.call.free(queued);
    queue.call.free(reached);
}

static void finish_call(Call* call, const Callback* data) {
    int kind = queue.layouts[call->number].kind;
    call->result = *data->result;
    if (!queue.is_open || (call->result && kind != CAPTURE)) return queue.call.free(call);
    copy_fields(call, data->parameters);
    copy_arguments(call);
    if (call->fields[KERNEL] && !call->fields[NODE] && data->kernel_name) {
        for (word at = 0; at + 1 < sizeof call->kernel_name && data->kernel_name[at]; at++)
            call->kernel_name[at] = data->kernel_name[at];
    }
    publish(call, kind == WORK || kind == CAPTURE);
}

extern "C" void on_driver_call(void*, word, word number, const Callback* data) {
    if (data->is_exit) {
        if (*data->kept) finish_call(*data->kept, data);
        return;
    }
    *data->kept = nullptr;
    number = (unsigned)number;
    int kind = queue.layouts[number].kind;
    word muted = queue.call.PyThread_tss_get(queue.muted_key);
    if (!queue.is_open || muted & WHOLLY || (muted && kind != ORDER)) return;
    if (kind == HOST_FUNCTION) precede_host_function(number, data->parameters);
    Call* call = *data->kept = new_call(number, muted);
    if (!call || muted) return;
    // This code has no unwind tables, so the stack can be walked only once its own frame is gone.
    auto backtrace = (decltype(&on_driver_call))queue.call.backtrace;
    [[clang::musttail]] return backtrace(call->stack, sizeof call->stack / sizeof(void*), 0, nullptr);
}

extern "C" Queue* the_queue() { return &queue; }

// Returns the latest call, which links to the earlier ones.
extern "C" Call* take_calls() {
    exchange(&queue.length, 0);
    return __atomic_exchange_n(&queue.latest, nullptr, __ATOMIC_SEQ_CST);
}

// Adds to this thread's `Muted` bits, and returns the previous bits, for `unmute`.
extern "C" word mute(word bits) {
    word before = queue.call.PyThread_tss_get(queue.muted_key);
    queue.call.PyThread_tss_set(queue.muted_key, before | bits);
    return before;
}

extern "C" void unmute(word before) { queue.call.PyThread_tss_set(queue.muted_key, before); }
